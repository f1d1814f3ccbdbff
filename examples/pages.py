"""Run the code of the manual's pages that draw their own pictures."""

import re
from contextlib import chdir
from shutil import copytree
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
from common import HERE, IMAGES, save


def drawn_by(page):
    text = (IMAGES.parent / f"{page}.md").read_text(encoding="utf-8")
    with TemporaryDirectory() as folder, chdir(folder):
        copytree(HERE, "examples")
        exec("".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)), {})
    return plt.gcf()


save(drawn_by("combining"), "combining")
save(drawn_by("centiles"), "centiles")
save(drawn_by("wages"), "wages")
save(drawn_by("papers"), "papers")
