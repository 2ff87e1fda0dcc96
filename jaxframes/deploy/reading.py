"""What a robot must measure: the bare env's observation, and the entries that each sensor makes."""

from jaxframes.base.trees import Path, PyTree, by_path, set_entry
from jaxframes.deploy.roles import Role, passed_entries
from jaxframes.pipe.pipe import Pipe

Origin = tuple[int, Path]  # An index into `pipe.layers`, and an entry that this layer makes.


class Reading:
    """It is shaped like the last sensor's output.

    An entry that the sensor passes on holds what the layers beneath make that entry from. If that
    is several arrays, they stand within it under their own names.

    Attributes:
        sensors: By its index in `pipe.layers`, the entries that each sensor passes on.
        places: Where in the reading each origin stands.
    """

    def __init__(self, pipe: Pipe, roles: list[Role]) -> None:
        self._layers = layers = pipe.layers
        self.sensors: dict[int, dict[Path, Path]] = {0: {}}
        for i, role in enumerate(roles, 1):
            if role is Role.SENSOR:
                self.sensors[i] = passed_entries(layers[i].effects)
        last = max(self.sensors)
        self.spec = layers[last].observation_spec
        self.places: dict[Origin, Path] = {}
        origins = {entry: self._origins(last, entry) for entry in by_path(self.spec)}

        def is_derived(entry: Path) -> tuple[bool, bool]:
            return len(origins[entry]) != 1, all(at[-1:] != entry[-1:] for _, at in origins[entry])

        for entry in sorted(origins, key=is_derived):
            new = sorted(origins[entry] - self.places.keys(), key=str)
            if len(origins[entry]) > 1 and (new := [origin for origin in new if origin[1]]):
                self.spec = set_entry(self.spec, entry, {})
            for i, at in new:
                place = entry + at if len(origins[entry]) > 1 else entry
                if place not in self.places.values():
                    self.places[i, at] = place
                    if i != last:
                        spec = by_path(layers[i].observation_spec)[at]
                        self.spec = set_entry(self.spec, place, spec)

    def _origins(self, index: int, entry: Path) -> set[Origin]:
        origins, entries = set(), {entry}
        for i in range(index, -1, -1):
            if (passed := self.sensors.get(i)) is None:
                needs = self._layers[i].effects.needs(("observation", *at) for at in entries)
                entries = {at[1:] for at in needs if at[0] == "observation"}
            else:
                origins |= {(i, at) for at in entries - passed.keys()}
                entries = {passed[at] for at in entries & passed.keys()}
            if not entries:
                break
        return origins

    def shown(self, index: int, reading: PyTree, beneath: PyTree, unseen: PyTree) -> list[PyTree]:
        """The arrays of one sensor's output. Those that no reading has come from `unseen`."""
        read, beneath = by_path(reading), by_path(beneath)
        known = {at: read[place] for (i, at), place in self.places.items() if i == index}
        known |= {at: beneath[source] for at, source in self.sensors[index].items()}
        return [known.get(at, hidden) for at, hidden in by_path(unseen).items()]
