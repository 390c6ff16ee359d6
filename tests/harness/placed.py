"""A round trip through a buffer with a table, checked as one whose experts are that table's slots."""

import dataclasses
from unittest import mock

from harness import forms
from harness.rounds import topology_of

from ubep import reference


def placed_round_trip(ep, group, inputs, form, call, topology=None):
    """`call` is the dispatch's number. Excluded ranks must have no tokens, and `topology` has them too."""
    table, members = ep.placement, ep._service.members
    excluded = set(range(group.size)) - set(members)
    topology = topology if excluded else topology_of(ep)
    slots = [
        reference.replicas(ids, inputs.num_experts, table, rank, call, excluded=excluded, topology=topology)
        if rank in members
        else ids
        for rank, ids in enumerate(inputs.ids)
    ]
    (ids,) = forms.on_device(ep, inputs.ids[group.rank])

    def with_the_models_ids(method):
        return lambda x, _, *rest, **options: method(x, ids, *rest, **options)

    methods = {name: with_the_models_ids(getattr(ep, name)) for name in ("dispatch", "start_dispatch")}
    with mock.patch.multiple(ep, **methods), mock.patch.object(forms, "topology_of", return_value=topology):
        return forms.round_trip(
            ep, group, dataclasses.replace(inputs, num_experts=table.numel(), ids=slots), form
        )
