"""Pickles keep opening: those of release 0.1.0, and today's."""

import copy
import gzip
import json
import pickle
import pickletools

import numpy as np
import pytest

import qrscale
from qrscale.results import stored
from tests.stored.cases import CASES, DATA, FOLDER, TAU, X, Y, values_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VALUES = json.loads((FOLDER / "values.json").read_text())
WITH_INFERENCE = ["arrays", "frame", "weighted", "curves", "gaps", "mean", "batch", "groups"]
RECORDS = sorted(CASES.keys() - {"estimator"})


@pytest.fixture
def released(tmp_path):
    def load(name):
        packed = FOLDER / f"{name.replace(' ', '_')}.pickle.gz"
        (path := tmp_path / "fit.pickle").write_bytes(gzip.decompress(packed.read_bytes()))
        return qrscale.load(path, trusted=True)

    return load


def assert_gives(result, name, expected):
    found = values_of(result, *CASES[name][1:])
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, 1e-9, 1e-12, err_msg=key)


@pytest.mark.parametrize("name", CASES)
def test_a_released_pickle_gives_its_values(released, name):
    result = released(name)
    assert_gives(result, name, VALUES[name])
    assert_gives(pickle.loads(pickle.dumps(result)), name, VALUES[name])
    assert repr(result)


@pytest.mark.parametrize("name", WITH_INFERENCE)
def test_a_released_fit_has_the_inference_of_a_new_one(released, name):
    old, new = released(name), CASES[name][0]()
    np.testing.assert_allclose(old.summary("ker").se, new.summary("ker").se, 1e-6)


@pytest.mark.parametrize("name", [name for name, (_, *new) in CASES.items() if new])
def test_a_released_model_can_be_saved(released, name, tmp_path):
    released(name).save(path := tmp_path / "model.json")
    assert_gives(qrscale.load(path, trusted=True), name, VALUES[name])


def test_a_released_fit_keeps_its_data_and_gains_the_mean_that_it_forgot(released):
    fit = released("mean")
    np.testing.assert_allclose(fit.predict(DATA[:2]), fit.fitted[:2])
    np.testing.assert_array_equal(fit.row_labels("year", "cluster"), DATA.year)
    assert released("groups")["a"].n_rows == 27
    draws = released("bootstrap")
    np.testing.assert_allclose(qrscale.fit(X, Y, TAU, draws.weights(3)).coef, draws.coef[3])


def copies_of(result):
    """Among them one from a pickle, which must name no class of ours."""
    data = pickle.dumps(result)
    words = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
    assert not [word for word in words if word.startswith(("qrscale.", "formulaic"))]
    return pickle.loads(data), copy.copy(result), copy.deepcopy(result)


@pytest.mark.parametrize("name", RECORDS)
def test_a_new_pickle_names_no_class_of_ours(name):
    result = CASES[name][0]()
    for again in copies_of(result):
        assert_gives(again, name, values_of(result, *CASES[name][1:]))
        assert repr(again) == repr(result)


@pytest.mark.parametrize("options", [{"se": "rank"}, {"cluster": "unit price"}, {"se": "boot"}])
def test_a_stored_summary_keeps_its_limits(options):
    summary = qrscale.rq("y ~ x + kind", DATA, TAU).summary(**options)
    for again in copies_of(summary):
        np.testing.assert_allclose(again.upper, summary.upper)
        np.testing.assert_array_equal(again.coef_df, summary.coef_df)


@pytest.mark.parametrize("options", [{}, {"scheme": "xy"}, {"cluster": "year"}])
def test_a_stored_bootstrap_keeps_its_weights_without_a_seed(options):
    draws = qrscale.rq("y ~ x", DATA, TAU, DATA.w - 1).bootstrap(3, **options)
    for again in copies_of(draws):
        refit = qrscale.rq("y ~ x", DATA, TAU, again.weights(1))
        residuals = Y - draws.coef[1] @ X[:, :2].T
        loss = residuals * (np.c_[TAU] - (residuals < 0)) @ again.weights(1)
        np.testing.assert_allclose(refit.objective, loss)
    for again in copies_of(band := draws.band()):
        np.testing.assert_array_equal(again.lower, band.lower)


def test_a_streamed_bootstrap_is_stored_without_its_rows():
    draws = qrscale.rq("y ~ x", DATA, TAU, "w", stream=True).bootstrap(3, seed=0)
    again = copies_of(draws)[0]
    np.testing.assert_allclose(again.interval(), draws.interval())
    assert repr(again)
    summary = draws.summary()
    assert repr(summary) == repr(copies_of(summary)[0])
    with pytest.raises(ValueError, match="pickled without its rows"):
        again.weights(0)


def test_a_pickle_remembers_whether_its_data_had_changed():
    design = np.asfortranarray(np.tile(X, (2, 1)))[::2]
    fit = qrscale.fit(design, Y)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fit)).residuals, fit.residuals, atol=1e-9)
    design[3, 1] += 1
    with pytest.raises(ValueError, match="X changed"):
        pickle.loads(pickle.dumps(fit)).summary()


def test_what_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "fit.pickle"
    path.write_bytes(data := pickle.dumps({"model": qrscale.fit(X, Y)}))
    assert qrscale.load(path, trusted=True)["model"].n_rows == len(Y)
    with pytest.raises(ValueError, match="trusted=True"):
        qrscale.load(path)
    monkeypatch.setattr(stored, "VERSION", 0)
    with pytest.raises(ValueError, match="later version"):
        qrscale.load(path, trusted=True)
    path.write_bytes(data[:100])
    with pytest.raises(ValueError, match="not a whole pickle"):
        qrscale.load(path, trusted=True)
