"""Run the code of the manual's pages that draw their own pictures."""

import re
from contextlib import chdir
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
from common import IMAGES, save

for page in "combining", "centiles", "wages":
    text = (IMAGES.parent / f"{page}.md").read_text(encoding="utf-8")
    with TemporaryDirectory() as folder, chdir(folder):
        exec("".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)), {})
    save(plt.gcf(), page)
