"""The claims about an SAE and its features."""

from collections.abc import Iterable, Iterator

import pandas as pd

from dialoc.results import Estimate, Finding, claim, verdict
from dialoc.results.claims import SWAPPED
from dialoc.results.findings import ONLY_APART, finding, p_text, too_few
from dialoc.stats import SIGNIFICANT, number


@claim("reconstructs", placebo="principal components as an SAE", compared="the variance that the SAE explains")
def reconstructs(quality: pd.DataFrame) -> Finding:
    row = quality.iloc[0]
    explained, has_control = Estimate.of(row, "explained_variance"), pd.notna(row.pca_explained_variance)
    found = bool(not row.problems and explained.low > row.pca_explained_variance) if has_control else None
    wording = "This SAE is too poor to interpret: {row[problems]}. " if row.problems else ""
    wording += "On held-out text the SAE explains {estimate:.3f} of the variance with {row[l0]:.0f} active features "
    wording += "a token"
    if has_control:
        how = "more" if explained.low > row.pca_explained_variance else "not clearly more"
        wording += f", which is {how} than the {{control_value:.3f}} of as many principal components."
    else:
        wording = f"Untested, as there is no training text to fit principal components on. {wording}."
    wording += " {row[dead]:.1%} of its features never fire there."
    if pd.notna(row.loss_recovered):
        wording += " Spliced in, it recovers {row[loss_recovered]:.2f} of the loss."
    control = ("principal components", row.pca_explained_variance)
    return verdict("", wording, explained, found, control=control, row=row)


@claim(
    "features differ",
    question=3,
    control="The same pairs with the two varieties swapped at random.",
    limit="That a feature stands for a variety. It may detect one word or one letter.",
    brief="some patterns inside {model} differ between the two varieties",
    rank=1,
)
def features_differ(row: pd.Series, sound: bool) -> Finding:
    difference, found = Estimate(*map(number, row[["held_out_difference", "held_out_low", "held_out_high"]])), None
    if not sound:
        wording = "whether features differ is untested, as the SAE is too poor."
    elif pd.isna(row.held_out_p):
        wording = "whether features differ is untested: among the held-out pairs, {too_few}."
    else:
        found = row.confirmed > 0 and not difference.holds(0)
        wording = (
            "of {row[picked]} features picked on half of the pairs, {row[confirmed]} differ between the sides on the "
            "other half, after correction for all of them. There the clearest, feature {row[held_out_feature]:.0f}, "
            "differs by {estimate:.3g}."
        )
        wording += f" {ONLY_APART} A feature may detect no more than a word or a letter." if found else ""
        wording += " Its interval holds 0, so that is not clear." if row.confirmed and not found else ""
    wording += " On all pairs the largest difference is {row[max_difference]:.3g}, against {row[max_swapped]:.3g} "
    wording += "with swapped labels."
    details = {"row": row, "too_few": too_few(row.units)}
    control = (SWAPPED, 0)
    return verdict(row.contrast, wording, difference, found, control=control, **details)


def difference_findings(differences: pd.DataFrame, sound: bool = True) -> Iterator[Finding]:
    return (features_differ(row, sound) for _, row in differences.iterrows())


@claim("features shared")
def features_shared(row: pd.Series, halves: pd.Series, comparisons: int, with_features: set[str]) -> Finding:
    names, p, found = [row["first"], row["second"]], min(1, row.p * comparisons), None
    wording = "untested, as features were not shown to differ in both."
    if with_features.issuperset(names):
        found = p < SIGNIFICANT
        wording = f"they {'' if found else 'do not clearly '}share features ({{p}} after Bonferroni's correction)."
    wording += (
        " Their top {top} overlap by {value:.2f}, against {swapped:.2f} with swapped labels, and {halves[0]:.2f} and "
        "{halves[1]:.2f} between halves of each."
    )
    details = {"top": row.top, "swapped": Estimate.of(row, "swapped"), "halves": halves[names].tolist(), "p": p_text(p)}
    control = ("swapped labels", row.swapped)
    return verdict(" and ".join(names), wording, Estimate(row.iou), found, control=control, **details)


def overlap_findings(overlap: pd.DataFrame, earlier: Iterable[Finding]) -> list[Finding]:
    with_features = {found.contrast for found in earlier if found.outcome == "found"}
    halves, between = overlap.query("first == second").set_index("first")["iou"], overlap.query("first != second")
    return [features_shared(row, halves, len(between), with_features) for _, row in between.iterrows()]


def side_findings(sides: pd.DataFrame) -> Iterator[Finding]:
    wording = (
        "feature {feature} has a mean of {value:.3g} on side b and {control_value:.3g} on side a. It was picked on "
        "these pairs, so this is untested."
    )
    for row in sides.itertuples():
        control = ("side a", row.mean_a)
        yield finding(
            row.contrast, "feature leans", wording, Estimate(row.mean_b), control=control, feature=row.feature
        )
