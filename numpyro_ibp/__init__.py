"""The Indian buffet process and the beta process for NumPyro."""

from numpyro_ibp import models
from numpyro_ibp.distributions import (
    IBP,
    BernoulliProcess,
    BetaProcess,
    BinaryMatrix,
    CollapsedGaussian,
    FiniteIBP,
    GaussianFactors,
    MarkovIBP,
    PoissonFactors,
    StickBreaking,
    StickBreakingIBP,
)
from numpyro_ibp.families.latent_gaussian import LatentGaussian
from numpyro_ibp.fitting.comparison import compare
from numpyro_ibp.fitting.fit import fit
from numpyro_ibp.fitting.result import Fit
from numpyro_ibp.infer.bitwise import bitwise
from numpyro_ibp.infer.collapsed import CollapsedGibbs
from numpyro_ibp.infer.elbo import IBP_ELBO
from numpyro_ibp.infer.evidence import log_evidence
from numpyro_ibp.infer.guide import AutoIBP
from numpyro_ibp.infer.kernel import IBPGibbs
from numpyro_ibp.infer.relaxed_kernel import IBPNUTS
from numpyro_ibp.infer.reparam import IBPReparam
from numpyro_ibp.infer.slice_kernel import SliceSampler
from numpyro_ibp.models.template import Template
from numpyro_ibp.process.buffet import predict_next_row, sample_buffet
from numpyro_ibp.process.left_ordered import left_order, left_ordered_log_prob
from numpyro_ibp.process.moments import expected_num_features
from numpyro_ibp.process.odds import SlotOdds
from numpyro_ibp.process.truncation import choose_truncation

__all__ = [
    "IBP",
    "IBPNUTS",
    "IBP_ELBO",
    "AutoIBP",
    "BernoulliProcess",
    "BetaProcess",
    "BinaryMatrix",
    "CollapsedGaussian",
    "CollapsedGibbs",
    "FiniteIBP",
    "Fit",
    "GaussianFactors",
    "IBPGibbs",
    "IBPReparam",
    "LatentGaussian",
    "MarkovIBP",
    "PoissonFactors",
    "SliceSampler",
    "SlotOdds",
    "StickBreaking",
    "StickBreakingIBP",
    "Template",
    "bitwise",
    "choose_truncation",
    "compare",
    "expected_num_features",
    "fit",
    "left_order",
    "left_ordered_log_prob",
    "log_evidence",
    "models",
    "predict_next_row",
    "sample_buffet",
]
