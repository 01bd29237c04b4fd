"""Compare: runs side by side, sweeps over α and β, and the experiments."""

from pages.shared.layout import render_page
from pages.shared.url_state import render_lazy_tabs
from pages.tabs.runs import render_runs_tab
from pages.tabs.sweeps import render_experiments_tab, render_grid_tab, restore_sweep_location

_TAB_RENDERERS = {
    "runs": render_runs_tab,
    "sweep": render_grid_tab,
    "experiments": render_experiments_tab,
}

with render_page("compare") as page:
    restore_sweep_location(page)
    name, tab = render_lazy_tabs(
        "tab", {name: page.translate(f"compare.{name}") for name in _TAB_RENDERERS}
    )
    with tab:
        _TAB_RENDERERS[name](page)
