"""For two hosts of two ranks."""

from __future__ import annotations

from .rig import CUTS, Case, Clicks, Keys, Twins


class Hosts(Case):
    def test_every_cut_trains_as_pytorch(self) -> None:
        on_hosts: list[Keys | str] = [
            {"type": "table_row_wise", "host_index": 1},
            {"type": "grid", "host_indexes": [1, 0]},
        ]
        for cut in CUTS + on_hosts:
            twins = Twins(Clicks(), sharding=cut)
            self.assertEqual(twins.tables.plan.to_dict()["topology"]["local_size"], 2)
            twins.train()
