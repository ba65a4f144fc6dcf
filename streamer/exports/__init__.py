"""Export formats, one module each. To add one, write its module and list it in `EXPORT_FORMATS`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamer.exports.document import MeetingDocument

EXPORT_FORMATS = {
    "html": "streamer.exports.html:render_html",
    "md": "streamer.exports.markdown:render_markdown",
    "csv": "streamer.exports.csv:render_csv",
    "vtt": "streamer.exports.vtt:render_vtt",
    "eaf": "streamer.exports.eaf:render_eaf",
}
"""Renderer of each `--to` value, as `module:function`, so that `--help` imports none of them."""


def render_document(format_name: str, document: MeetingDocument) -> str:
    """Render `document` in `format_name`, a key of `EXPORT_FORMATS`."""
    return str(resolve_name(EXPORT_FORMATS[format_name])(document))
