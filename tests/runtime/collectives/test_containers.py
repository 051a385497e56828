"""The walk over nested values."""

import dataclasses

import torch

from codegen.runtime.collectives.containers import map_tensors, tensors_in


@dataclasses.dataclass
class Settings:
    scale: torch.Tensor
    width: int

    def __getattribute__(self, name):
        if name == "width":
            raise RuntimeError("it varies by layer")
        return super().__getattribute__(name)


def test_a_field_that_refuses_to_be_read_is_passed_over_and_kept():
    settings = Settings(torch.ones(2), 7)
    assert [name for name, _ in tensors_in({"config": settings})] == ["output.config.scale"]
    changed = map_tensors(torch.neg, settings)
    assert changed.scale.tolist() == [-1, -1] and vars(changed)["width"] == 7
