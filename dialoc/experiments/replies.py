"""`dialoc replies`"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dialoc.errors import DialocError, check_positive
from dialoc.pins import pinned
from dialoc.running import inputs
from dialoc.running.analysis import Analysis, Experiment
from dialoc.running.command import run_analysis
from dialoc.running.context import Context
from dialoc.running.counting import CountingSettings
from dialoc.running.grouping import GroupSettings


@dataclass(frozen=True, kw_only=True)
class Settings(CountingSettings, GroupSettings):
    """Counts which variety the model writes: with no cue, after side a, and after side b. With --chat it replies.

    It also measures drift: across how many tokens of other text a cue holds.
    """

    by_content = CountingSettings.by_content | {"prompts", "filler"}

    prompts: Path | None = None
    """A text file with a prompt a line, to follow the cue. By default the start that a pair's sides share."""
    filler: Path | None = None
    """For drift: a text file with a sentence a line that belongs to both sides. By default the identical pairs."""
    marks: int = 60
    """Stop sampling once the replies after a cue hold this many marks, on average over the two sides."""
    samples: int = 240
    """Or once this many prompts have been sampled, each after every kind of cue."""
    max_new_tokens: int = 32
    """The length of a reply."""
    temperature: float = 1.0
    """1 samples the model's own distribution."""
    drift: int = 512
    """The most tokens of filler between a cue and a choice: 32, 128 or 512. 0 leaves drift out."""
    cues: int = 4
    """How many pairs' starts each cue is put before, in turn."""

    def unused(self) -> set[str]:
        return {"protocol"}


def prepare(settings: Settings) -> Experiment:
    from dialoc.contrasts.filler import own_filler
    from dialoc.contrasts.sources.sentences import texts_of

    sizes = settings.pick("marks", "samples", "max_new_tokens", "temperature", "cues")
    check_positive(**sizes)
    if settings.drift < 0:
        raise DialocError(f"--drift must be 0 or more, not {settings.drift}.")
    contrasts, words = inputs.contrasts_for(settings), settings.word_list()
    prompts = pinned(texts_of, settings.prompts or ())
    # From the whole file, since the pairs that are drawn hold no identical ones.
    fillers = [
        pinned(texts_of, settings.filler) if settings.filler else own_filler(inputs.read_contrast(name))
        for name in settings.contrast
    ]

    def analyse(context: Context) -> None:
        from dialoc import behaviour

        options = sizes | settings.pick("drift", "by", "seed", "max_tokens", prompts=prompts, words=words)
        results = [
            behaviour.replies(context.model(), contrast, filler=filler, **options)
            for contrast, filler in zip(contrasts, fillers, strict=True)
        ]
        context.run.record_results(results, "skipped")
        context.run.write_results(results, "replies", "rates", "test", "drift", *["by_group"] * bool(settings.by))

    texts = {"prompt texts": prompts, "filler texts": fillers} | settings.group_inputs(contrasts)
    return Experiment(settings, contrasts, analyse, inputs=texts | settings.word_inputs())


ANALYSIS = Analysis(
    name="replies",
    purpose="which variety does the model write, and for how long does it keep to it?",
    settings=Settings,
    prepare=prepare,
    view="dialoc.behaviour.reply_view",
    method_version=1,
)
main = partial(run_analysis, ANALYSIS)

if __name__ == "__main__":
    main()
