"""What install does for the loss: on logits that stay sharded under loss parallelism, and otherwise on full ones."""

from typing import Any

from torch import nn

from codegen.plan import paths
from codegen.plan.placement import R
from codegen.runtime.collectives.differentiable import Collectives
from codegen.runtime.kernels.matmul import can_swap_matmul
from codegen.runtime.parallel.loss.gathered_logits import tile_the_loss
from codegen.runtime.parallel.loss.own_tokens import share_the_head
from codegen.runtime.parallel.loss.sharded_logits import ShardedHead
from codegen.runtime.sharding.installation import Installation, Usage, after_forward, record_of


def apply_loss_parallel(model: Any, installation: Installation) -> None:
    axes, widths = installation.axes, dict[nn.Module, int]()
    for site, record in installation.boundaries:
        tp, outputs = record.collectives.get("tp"), site.contract.outputs
        if site.entry.holds_logits:
            ((_, split),) = next(iter(record.specs.values())).splits
            head = ShardedHead(split.sizes, record.collectives["tp"], installation.pipeline is not None)
            after_forward(record.module, head)
            record.usages.append(Usage(forward=(("tp", "all_gather"),)))
        elif tp and tp.output_widths and outputs and all(placement == R for placement in outputs[0].dst):
            widths[record.module] = sum(tp.output_widths)
    if widths:  # the head is the widest linear layer whose result is gathered
        tile_the_loss(model, max(widths, key=widths.__getitem__))
    own = getattr(model, "get_output_embeddings", lambda: None)()
    if "cp" not in axes or not own or own in widths:
        return
    # A head that gathers its logits over tp needs all of them at once.
    record = record_of(own)
    is_local = not record.own_site or record.own_site.entry.holds_logits or not record.own_site.entry.boundary
    if (
        installation.plan.parallel_dims.loss_parallel
        and is_local
        and "cp" not in record.rank_local
        and can_swap_matmul(own)
    ):
        share_the_head(model, own, Collectives(axes["cp"], paths.shown(record.path), own))
    if "tp" not in axes:
        tile_the_loss(model, own)
