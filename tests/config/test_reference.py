from support import ROOT

from crossbeam.config import reference


def test_settings_page_is_up_to_date():
    assert (ROOT / "docs/settings.md").read_text() == reference.render_page()
