"""Tools, model output and images for the tests of several protocols."""

import base64
import io

from tests.chat.formats import make_tool
from tests.models import draw_shape

WEATHER_TOOL = make_tool("get_weather", city={"type": "string"})
TOOL_CALL_OUTPUT = "<think>\nLook it up.\n</think>\n\n" + "\n".join(
    f'<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for city in ("Paris", "Zürich")
)


def make_image_url(colour):
    draw_shape(colour, "circle", 32).save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
