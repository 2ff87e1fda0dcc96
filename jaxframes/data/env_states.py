"""Records the bare env's state from its report, and each sub-step's from `info`."""

import jax

from jaxframes.base.trees import PyTree, by_path, entry_path, select, zeros_like
from jaxframes.core.timestep import TimeStep, map_nested, with_info
from jaxframes.pipe.pipe import Pipe, start_each
from jaxframes.pipe.report import Report, Reported, split_report
from jaxframes.pipe.state import PipeState
from jaxframes.transforms.substeps import SubstepState


def reporting_states(
    pipe: Pipe, state: PipeState, timestep: TimeStep
) -> tuple[PipeState, TimeStep]:
    """The two in the form that the pipe gives them while it reports its env's state."""
    pipe.batch.require_device("its state cannot be recorded", "Take 'env_state' out of record")
    env_state, report = split_report(state.env)
    report = (report or Report())._replace(env_state=(env_state,))
    if any(isinstance(x, TimeStep) for x in timestep.info.values()):
        known = by_path(timestep)
        like = jax.eval_shape(
            lambda: start_each(pipe, jax.random.key(0), None, {"report": report})[1]
        )
        timestep = jax.tree.map_with_path(
            lambda path, x: known.get(entry_path(path), x), zeros_like(like)
        )
    return state._replace(env=Reported(env_state, report)), timestep


def recorded_states(state: PipeState, timestep: TimeStep) -> dict[str, PyTree]:
    """The env's state after the step, and an `info` whose sub-steps each have theirs."""

    def opened(one: TimeStep) -> TimeStep:
        entry = one.info.get("env_state")
        return with_info(one, env_state=entry.env_state) if isinstance(entry, SubstepState) else one

    present, report = state.env
    env_state = select(timestep.first & ~timestep.valid, present, report.env_state[0])
    return {"env_state": env_state, "info": map_nested(opened, timestep).info}
