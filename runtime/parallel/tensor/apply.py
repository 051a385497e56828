"""What install does for tensor parallelism, once the parameters are sharded and the forwards bound."""

import torch
from torch import nn

from codegen.plan.contracts import Site
from codegen.plan.forms import Form
from codegen.runtime.collectives.overlap import overlap_backward
from codegen.runtime.sharding.attributes import local_values, set_local
from codegen.runtime.sharding.installation import Installation, InstalledModule


def apply_tensor_parallel(installation: Installation) -> None:
    for site, record in installation.boundaries:
        contract, tp = site.contract, record.collectives.get("tp")
        if tp:
            for name, value in local_values(record.module, site.entry, tp.rank, tp.size).items():
                owner, attribute, full = set_local(record.module, name, value)
                record.full_attributes.append((owner, attribute, full))
                record.local_attributes.append((owner, attribute, value))
        if contract.form != Form.IDENTITY and "weight" in record.specs:
            _describe_weight(site, record)
        # A gathered input's sum is a reduce_scatter, which does not overlap.
        if contract.form == Form.TP_COLLECTIVE and any("tp" in port.summed and not port.op for port in contract.inputs):
            overlap_backward(record)


def _describe_weight(site: Site, record: InstalledModule) -> None:
    """Tells an embedding's collectives which rows it holds, and a linear layer's how wide each rank's result is."""
    contract, module = site.contract, record.module
    full_inputs = all(port.src == port.dst for port in contract.inputs)
    plain_linear = type(module).__bases__[0].forward is nn.Linear.forward and not contract.injection and full_inputs  # type: ignore[attr-defined]
    for axis, split in record.specs["weight"].splits:
        if axis.name == contract.lookup_axis:
            rows = split.indices(axis.rank)
            table = record.collectives[axis.name].row_of_token = torch.full((split.extent, 1), -1, device="cpu")
            table[rows, 0] = torch.arange(len(rows), device="cpu")
            assert isinstance(module, nn.Embedding)
            if module.padding_idx is not None:
                row = int(table[module.padding_idx])
                record.inner_attributes.append((module, "padding_idx", row if row >= 0 else None))
        elif plain_linear and split.dim == 0:
            record.collectives[axis.name].output_widths = split.sizes  # saves each gather a round of asking for them
