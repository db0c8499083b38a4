"""An AnnData is fitted like its matrix, and takes the results back by label."""

import anndata
import numpy as np
import pandas as pd
import pytest
from numpyro import handlers
from scipy import sparse

from numpyro_ibp import Fit, models
from numpyro_ibp.data.containers import as_matrix
from numpyro_ibp.estimator import IBPTransformer
from tests import cases
from tests.fits import fitted, quiet

X = cases.blocks(0).X
SHORT = {"num_warmup": 100, "num_samples": 100, "num_chains": 2}


def annotated(form=np.array):
    obs, var = (
        pd.DataFrame(index=[f"{x}{i}" for i in range(n)])
        for x, n in zip("cg", X.shape, strict=True)
    )
    return anndata.AnnData(form(0 * X + 1), obs, var, layers={"raw": form(X)})


@pytest.mark.parametrize("form", [np.array, sparse.csr_matrix, sparse.csc_array])
def test_views_files_and_layers_give_their_matrix(form, tmp_path):
    adata = annotated(form)
    adata.X = form(X)
    adata.write_h5ad(tmp_path / "data.h5ad")
    backed = anndata.read_h5ad(tmp_path / "data.h5ad", backed="r")
    for each, expected in ((adata, X), (backed, X), (adata[::2, 3:], X[::2, 3:])):
        for layer in (None, "raw"):
            found, labels = as_matrix("X", each, layer=layer)
            np.testing.assert_array_equal(sparse.coo_array(found).toarray(), expected)
            assert labels.rows.equals(each.obs_names) and labels.columns.equals(each.var_names)
    trace = handlers.trace(handlers.seed(models.gaussian, 0)).get_trace(adata, truncation=2)
    np.testing.assert_array_equal(trace["X"]["value"], X)


def test_the_layer_is_kept_and_results_are_written_by_label(tmp_path):
    adata, plain = annotated(sparse.csr_matrix), fitted("gaussian")[1]
    quiet(adata, layer="raw", **SHORT).save(tmp_path / "fit")
    result = Fit.load(tmp_path / "fit")
    np.testing.assert_array_equal(result.features, plain.features)
    found = result.transform(adata[:5, ::-1])
    np.testing.assert_array_equal(found, plain.transform(X[:5]))
    assert found.index.equals(adata.obs_names[:5])
    np.testing.assert_array_equal(plain.score(adata[:2], layer="raw"), plain.score(X[:2]))

    other = adata[::-2, ::-1].copy()
    other.var_names = ["unfitted", *other.var_names[1:]]
    assert result.to_anndata(other) is other
    other.write_h5ad(tmp_path / "data.h5ad")
    other = anndata.read_h5ad(tmp_path / "data.h5ad")
    np.testing.assert_array_equal(other.obsm["X_ibp"], plain.weights[::-2])
    np.testing.assert_array_equal(other.obsm["ibp_assignments"], plain.assignments[::-2])
    np.testing.assert_array_equal(other.varm["ibp"], [[0] * 4, *plain.features.T[-2::-1]])
    np.testing.assert_array_equal(other.uns["ibp"]["support"], result.support)
    assert result.to_anndata(key="own").obs_names.equals(adata.obs_names)

    other.obs_names = ["new", *other.obs_names[1:]]
    with pytest.raises(ValueError, match=r"rows that were not fitted, such as \['new'\]"):
        result.to_anndata(other, "again")
    assert "again" not in other.varm
    with pytest.raises(ValueError, match="100 rows without labels"):
        plain.to_anndata(other)


def test_the_transformer_reads_a_layer():
    adata = annotated()
    step = IBPTransformer(layer="raw", **SHORT).fit(adata)
    np.testing.assert_array_equal(step.components_, fitted("gaussian")[1].features)
    np.testing.assert_array_equal(step.transform(adata[:5, ::-1]), step.transform(X[:5]))


def test_a_wrong_layer_is_named():
    with pytest.raises(ValueError, match=r"no layer 'counts'. Its layers are \['raw'\]"):
        quiet(annotated(), layer="counts")
    with pytest.raises(ValueError, match=r"X\.X is None"):
        quiet(anndata.AnnData(layers={"raw": X}, shape=X.shape))
    with pytest.raises(TypeError, match="layer is for an AnnData"):
        quiet(X, layer="raw")
