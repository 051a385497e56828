import hand_written_models as toys
import pytest
import torch

import codegen
from codegen.harness.simulation import simulate
from codegen.runtime.install.generated import Generated
from codegen.runtime.install.validation import prepare
from codegen.runtime.sharding.installation import installation_of


@pytest.fixture(scope="module")
def on_three_ranks(tmp_path_factory):
    model = toys.Stack()
    plan = codegen.freeze(model, tp=3, example_inputs=torch.randn(2, 7, 5))
    prepared = prepare(model, Generated.read(codegen.emit(plan, tmp_path_factory.mktemp("frozen") / "generated")))
    return lambda work: simulate(model, prepared, lambda local: work(installation_of(local).axes["tp"].transport))


def test_collectives_and_messages_arrive(on_three_ranks):
    def shift_and_sum(transport):
        rank, got = transport.rank, torch.empty(())
        transport.send_receive.run({(rank + 1) % 3: torch.tensor(float(rank))}, {(rank - 1) % 3: got})
        return got.item(), transport.all_reduce.run(got).item()

    assert on_three_ranks(shift_and_sum) == [(2, 3), (0, 3), (1, 3)]


@pytest.mark.parametrize(
    "work",
    [
        lambda transport: transport.rank and transport.all_reduce.run(torch.ones(1)),
        lambda transport: transport.send_receive.run({}, {(transport.rank + 1) % 3: torch.ones(1)}),
        lambda transport: transport.rank and transport.send_receive.run({0: torch.ones(1)}, {}),
    ],
    ids=["a rank stays away", "nobody sends", "nobody receives"],
)
def test_a_wait_that_cannot_end_is_an_error(on_three_ranks, work):
    with pytest.raises(RuntimeError, match="do not issue the same collectives"):
        on_three_ranks(work)
