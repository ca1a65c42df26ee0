"""What all commands share: settings, planning, a run's identity, progress, the console and studies."""
