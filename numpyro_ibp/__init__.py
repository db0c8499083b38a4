"""The Indian buffet process and the beta process for NumPyro."""

from numpyro_ibp.distributions import (
    IBP,
    BernoulliProcess,
    BetaProcess,
    FiniteIBP,
    StickBreaking,
    StickBreakingIBP,
)
from numpyro_ibp.process.buffet import predict_next_row, sample_buffet
from numpyro_ibp.process.left_ordered import left_order, left_ordered_log_prob
from numpyro_ibp.process.moments import expected_num_features
from numpyro_ibp.process.truncation import choose_truncation

__all__ = [
    "IBP",
    "BernoulliProcess",
    "BetaProcess",
    "FiniteIBP",
    "StickBreaking",
    "StickBreakingIBP",
    "choose_truncation",
    "expected_num_features",
    "left_order",
    "left_ordered_log_prob",
    "predict_next_row",
    "sample_buffet",
]
