from typing import Any

Array = Any
