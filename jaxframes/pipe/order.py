"""The order of transforms that is right at episode boundaries."""

from collections.abc import Sequence

from jaxframes.base import checks
from jaxframes.base.trees import nodes
from jaxframes.core.lasting import Lasting
from jaxframes.core.statistics import Pooled, is_learning
from jaxframes.core.transform import STAGES, Transform
from jaxframes.pipe.layer import AnyTransform

RANKS = {stage: rank for rank, stage in enumerate(STAGES, 1)}


def check_order(transforms: Sequence[AnyTransform]) -> None:
    for transform in transforms:
        if not isinstance(transform, AnyTransform):
            raise TypeError(
                f"transforms holds {transform!r:.80}, which is not a transform. Pass instances, "
                "such as AutoReset(), and wrap a function in Map(fn)."
            )
        if isinstance(transform, Lasting) and not (
            isinstance(transform, Transform) and transform.stage == "timing"
        ):
            raise TypeError(
                f"{transform!r} is Lasting, which only a transform of an env that stands before "
                "AutoReset can be. Subclass jf.Lasting and jf.Transform, and set no stage."
            )
    ranks = [rank for rank in map(_rank, transforms) if rank]
    if ranks.count(RANKS["reset"]) > 1:
        raise ValueError(f"transforms={transforms!r} resets twice. Keep one AutoReset.")
    if ranks != sorted(ranks):
        ordered = iter(sorted(filter(_rank, transforms), key=_rank))
        fixed = [next(ordered) if _rank(one) else one for one in transforms]
        raise ValueError(
            f"transforms={transforms!r} is in the wrong order. Those that decide when the env "
            "steps or where it starts come first, then AutoReset, then running statistics: use "
            f"pipe({', '.join(map(repr, fixed))})."
        )


def _rank(transform: AnyTransform) -> int:
    """0 for one that may stand anywhere, as a frozen normalizer may: it learns nothing."""
    is_pooled = transform.stage == "statistics" and nodes(transform, Pooled)
    if transform.stage is None or (is_pooled and not is_learning(transform)):
        return 0
    return RANKS[checks.choice("stage", transform.stage, STAGES)]


def reset_place(transforms: Sequence[AnyTransform]) -> int:
    """The index of the `AutoReset` among these, or that at which one is to be put."""
    stages = [transform.stage for transform in transforms]
    if "reset" in stages:
        return stages.index("reset")
    timed = max((i + 1 for i, stage in enumerate(stages) if stage == "timing"), default=0)
    return [*stages, "statistics"].index("statistics", timed)
