from xml.etree import ElementTree

from refnet._util.tables import Table


def parsed(table):
    return ElementTree.fromstring(f"<div>{table._repr_html_()}</div>")


def test_every_cell_has_its_own_padding_and_no_colour_that_a_dark_page_would_hide():
    page = parsed(Table("caption", ["a", "b"], [["1", "2"], ["3", "4"]]))
    cells = [cell for row in page.iter("tr") for cell in row]
    assert [cell.text for cell in cells] == ["a", "b", "1", "2", "3", "4"]
    for cell in cells:
        properties = {rule.partition(":")[0] for rule in cell.get("style").split(";")}
        assert "padding" in properties
        assert not properties & {"color", "background"}


def test_markup_stays_text_in_every_part():
    text = '<b id="x">&'
    page = parsed(Table(text, [text], [[text]], [text], [text]))
    assert list(page.itertext()) == [text] * 5
