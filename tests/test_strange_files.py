"""A file that is damaged, or made by a stranger, is refused clearly and runs nothing."""

import hashlib
import json

import pytest
from numpy.testing import assert_array_equal

import qrscale
from tests.stored.models import DATA, KEPT

TEXT = KEPT.read_text()
HARMFUL = [
    "open('ran', 'w')",
    "I(x + len(open('ran', 'w').name))",
    "I(x.to_csv('ran'))",
    "np.save('ran', x)",
    "I(x.apply('to_csv', args=['ran']))",
    "I(x.__class__)",
    "I(x.dt.__init__)",
    "I([x for _ in range(10**12)])",
    "I((lambda: x)())",
    "I(f'{x}')",
    "I(x + 9**9**9)",
    "I(x + abs(9)**I(9)**abs(9)**9)",
    "I(x + ((1 < 2) + (1 < 2))**10**12)",
    "I(x + np.power(10**18 * 10**18, 10**12))",
    "I(x + (1 << 10**12))",
    "I(x + round(5, -10**12))",
    "np.round(x, -2000000000)",
    "I(x + [0] * 10**12)",
    "I(kind * 10**12)",
    "I('%999999999999d' % x)",
    "I(np.where(x > 0, 5, day) ** 10**12)",
    "I(np.zeros(10**12) + x)",
    "np.add.outer(x, x)",
    "np.exp(x, out=x)",
    "I(x.clip(0, 1, inplace=True))",
    "I(day.dt.tz_convert('dateutil/ran').dt.hour)",
    "poly(x, 10**12)",
    "hashed(x, 1000000000000)",
    "C(x, levels=range(10**12))",
    "C(x, **open('ran', 'w'))",
    "C(x, contr.treatment(open('ran', 'w')))",
    "-" * 9000 + "x",
    "x + " * 9000 + "x",
]


def record(kind, **parts):
    return {"type": kind, **parts}


def pairs(**items):
    return record("dict", items=list(items.items()))


@pytest.fixture
def forged(tmp_path, monkeypatch):
    """Load a file that was changed, and given the checksum that the manual describes."""
    monkeypatch.chdir(tmp_path)
    qrscale.rq("y ~ x + kind + day", DATA).save(path := tmp_path / "model.json")
    whole = json.loads(path.read_text())

    def load(code="x", learnt=None, formula=(), **parts):
        own = whole["model"]["source"]["model"]
        own["codes"]["items"][1][1], own["learnt"] = code, pairs(**learnt or {})
        own.update(formula)
        whole["model"].update(parts)
        text = json.dumps(whole["model"], separators=(",", ":"), sort_keys=True)
        path.write_text(json.dumps(whole | {"sha256": hashlib.sha256(text.encode()).hexdigest()}))
        return qrscale.load(path)

    yield load
    assert list(tmp_path.iterdir()) == [path]


def test_harmful_terms_are_refused(forged):
    assert forged("I(2 * x)").predict(DATA).shape == (len(DATA),)
    for code in HARMFUL:
        with pytest.raises(ValueError, match=r"goes beyond arithmetic.*trusted=True"):
            forged(code)


def test_harm_cannot_hide_in_what_a_formula_learnt(forged):
    column = record("array", dtype="float64", shape=[2, 1], values=[[1], [2]])
    for code, learnt in [
        ("I(x + x.max() ** x.max())", {"`x`.max()": 10**15}),
        ("I(x.max() * 10**12)", {"`x`.max()": "text"}),
        ("I(x + x.max())", {"`x`.max()": column}),
        ("I(day.dt.days ** day.dt.days)", {"`day`.dt": 1}),
        ("poly(x)", {"poly(`x`)": pairs(degree=10**12)}),
        ("cr(x)", {"cr(`x`)": pairs(knots=list(range(10**4)))}),
        ("I(x * poly(x))", {"poly(`x`)": pairs(degree=1)}),
        ("I(x * scale(x))", {"scale(`x`)": pairs(center=column, scale=1)}),
    ]:
        with pytest.raises(ValueError, match="goes beyond arithmetic"):
            forged(code, learnt)


def test_a_false_width_is_found_before_the_design_is_made(forged):
    model = forged(formula={"blocks": [[1, [record("tuple", values=["kind", False])] * 15]]})
    with pytest.raises(ValueError, match="gives 14348907 columns here, not 5"):
        model.predict(DATA)


@pytest.mark.parametrize(
    "parts",
    [
        {"type": "sample"},
        {"tau": record("os.system", command="touch ran")},
        {"tau": record("array", dtype="float64", shape=[2], values=[0.1, 0.2])},
        {"penalty": record("array", dtype="U999999999", shape=[1], values=["a"])},
        {"penalty": record("array", dtype="float64", shape=[10**12, 0], values=[])},
        {"penalty": record("zone", name="../../ran")},
        {"predict": 1},
    ],
)
def test_false_records_are_refused(forged, parts):
    with pytest.raises(ValueError, match="is damaged: "):
        forged(**parts)


def test_other_terms_work_on_trust(tmp_path):
    fit = qrscale.rq("y ~ I(person.str.len()) + I(kind.map(kind.value_counts()) * x)", DATA)
    with pytest.warns(UserWarning, match="will load only with trusted=True"):
        fit.save(path := tmp_path / "model.json")
    with pytest.raises(ValueError, match=r"person\.str\.len.*trusted=True"):
        qrscale.load(path)
    with pytest.raises(ValueError, match="trusted must be one of"):
        qrscale.load(path, trusted="no")
    assert_array_equal(qrscale.load(path, trusted=True).predict(DATA), fit.predict(DATA))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a whole model file"),
        ("y,x\n1,2\n", "not a whole model file"),
        (TEXT[:-9], "not a whole model file"),
        ("[" * 10**6, "not a whole model file"),
        ('{"version": 1}', "JSON of another kind"),
        (TEXT.replace("0.9]", "0.8]", 1), "damaged, or was edited"),
        (TEXT.replace('"version":1', '"version":2'), "format 2, of a later version"),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_file_is_named(tmp_path, text, message):
    (path := tmp_path / "model.json").write_text(text)
    with pytest.raises(ValueError, match=f"model.json .*{message}"):
        qrscale.load(path)


def test_an_oversized_file_is_not_read(tmp_path):
    with (path := tmp_path / "model.json").open("wb") as file:
        file.truncate(10**10)
    with pytest.raises(ValueError, match="at most 250 MB"):
        qrscale.load(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_layout_and_encoding_are_no_damage(tmp_path, encoding):
    text = json.dumps(json.loads(TEXT), indent=2, sort_keys=True)
    (path := tmp_path / "model.json").write_text(text, encoding, newline="\r\n")
    for trusted in False, True:
        assert_array_equal(qrscale.load(path, trusted=trusted).coef, qrscale.load(KEPT).coef)
