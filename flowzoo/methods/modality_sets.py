"""Values for `Method.supported_modalities` that also cover the modalities of plugins."""


class AllExcept:
    """A container of every modality name but `excluded`."""

    def __init__(self, *excluded: str) -> None:
        self.excluded = excluded

    def __contains__(self, modality: object) -> bool:
        return modality not in self.excluded


ALL_MODALITIES = AllExcept()
