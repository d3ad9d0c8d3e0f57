"""Takes a dealer to the place in the data that a checkpoint holds, whichever kind of run has written it."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..data_position import DataPosition
from .dealer import Dealer
from .sources import Layout, Streamed


def resume(dealer: Dealer, saved: DataPosition, rows_per_draw: int) -> None:
    """`rows_per_draw` are those that all processes of the saved run took with one batch each."""
    if saved.deal is not None and (deals := _fitting(dealer, saved.deal)) is not None:
        usual = saved.deal["usual_layout"]
        usual = usual if getattr(dealer.source, "by_files", False) or usual[0] == 1 else dealer.source.layout
        dealer.move_to(replace(saved, deal=saved.deal | {"deals": deals, "usual_layout": usual}))
        return
    if saved.deal is not None:
        warnings.warn("The data is not that of the checkpoint, so its epoch begins anew.", stacklevel=1)
        saved = DataPosition(saved.epoch)
    source, draws = dealer.source, -(-saved.batches // dealer.source.repeats.times)
    layout, rows, processes = source.layout, draws * rows_per_draw, max(rows_per_draw // source.width, 1)
    if isinstance(source, Streamed) and draws:  # without a seed, as Accelerate divides it: by its files if it can
        by_files = source.files >= processes and (source.by_files or saved.stream_seed is None)
        layout = (
            Layout(processes, layout.workers, source.width) if by_files else Layout(1, layout.workers, rows_per_draw)
        )
        rows //= layout.parts
    dealer.begin_amid(saved, layout, rows)


def _fitting(dealer: Dealer, ledger: Mapping[str, Any]) -> Any:
    """The saved deals. If the data has changed but not its size, the place counts for the new data."""
    source, (deal, *others) = dealer.source, ledger["deals"].values()
    if dealer.key in ledger["deals"]:
        return ledger["deals"]
    if isinstance(source, Streamed):
        fits = Layout(*ledger["usual_layout"]).parts <= source.files and not deal["lengths"]
    else:
        fits = deal["lengths"].get(0) == source.length
    return {dealer.key: deal} if fits and not others else None
