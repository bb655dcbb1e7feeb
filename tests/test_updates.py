"""Properties of the closed-form updates, over the whole range of sizes that training can meet."""

import dataclasses
import math
import subprocess
import sys
from decimal import Decimal, localcontext

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import optimize, stats
from torch.testing import assert_close

from add_nbs.errors import UserError
from add_nbs.priors.hyperpriors import HYPERPRIORS, HalfCauchy, InverseGamma, LogUniform, as_hyperprior
from add_nbs.priors.scales import (
    FACTOR_FLOOR,
    PRIORS,
    VARIANCE_FLOOR,
    check_prior,
    em_update,
    gaussian_kl,
    row_variance,
    update_lam,
    update_tau,
)


def powers_of_ten(low, high):
    return st.floats(low, high).map(lambda exponent: 10.0**exponent)


moments, counts, parameters = powers_of_ten(-12, 6), powers_of_ten(0, 6).map(round), powers_of_ten(-3, 2)
FAMILIES = {
    "inverse-gamma": st.builds(InverseGamma, parameters, parameters),
    "half-cauchy": st.builds(HalfCauchy, parameters),
    "log-uniform": st.just(LogUniform()),
}
each_family = pytest.mark.parametrize("name", FAMILIES)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
each_prior = pytest.mark.parametrize("prior", PRIORS)


def log_p(hyperprior, v):
    """The log density less its constant. It accepts complex numbers, for `slope`."""
    match hyperprior:
        case InverseGamma(alpha, beta):
            return -(alpha + 1) * np.log(v) - beta / v
        case HalfCauchy(eta):
            return -np.log(1 + v / eta**2)
    return -np.log(v)


def slope(hyperprior, M, D, log_v):
    """The ELBO's derivative in log v, by a complex step, which has no cancellation."""
    v = np.exp(log_v + 1e-30j)
    return (-D / 2 * np.log(v) - M / (2 * v) + log_p(hyperprior, v)).imag / 1e-30


def elbo_terms(hyperprior, M_rows, n_out, lam, tau):
    M_rows, lam, tau = (x.double().numpy() for x in (M_rows, lam, tau))
    v = lam * tau
    return np.concatenate(
        [-n_out / 2 * np.log(v), -M_rows / (2 * v), log_p(hyperprior, lam), log_p(hyperprior, tau)]
    )


def draw_matrix(data, dtype):
    """Row sums, a row length, and factors to start from."""
    n_in = data.draw(st.integers(1, 8))

    def vector(elements, size):
        return torch.tensor(data.draw(st.lists(elements, min_size=size, max_size=size)), dtype=dtype)

    factors = powers_of_ten(-6, 3)
    return vector(moments, n_in), data.draw(counts), vector(factors, n_in), vector(factors, 1)


def assert_relative(actual, expected, rtol):
    assert_close(actual, expected, rtol=rtol, atol=0)


@each_family
@each_dtype
@given(data=st.data(), M=moments, D=counts)
def test_update_is_the_root_of_the_slope_and_a_maximum(name, dtype, data, M, D):
    hyperprior = data.draw(FAMILIES[name])
    root = optimize.brentq(lambda u: slope(hyperprior, M, D, u), -60, 30, xtol=1e-14)
    assert slope(hyperprior, M, D, root - 1e-3) > 0 > slope(hyperprior, M, D, root + 1e-3)
    rtol = max(16 * torch.finfo(dtype).eps, 1e-12)  # rounding in the update, or in the root finder
    assert abs(hyperprior.update(torch.tensor(M, dtype=dtype), D).item() / math.exp(root) - 1) < rtol


@each_dtype
@given(M=powers_of_ten(-20, 25), D=counts, eta=parameters)
@example(M=1e-12, D=10**6, eta=1.0)
@example(M=1e25, D=10**6, eta=100.0)
@example(M=1e25, D=1, eta=1e-3)
@example(M=2500.0, D=2500, eta=1.0)
def test_half_cauchy_keeps_the_digits_of_the_printed_formula(dtype, M, D, eta):
    with localcontext(prec=100):
        m, e2 = Decimal(M), Decimal(eta) ** 2
        exact = float((m - e2 * D + (m**2 + (2 * D + 8) * e2 * m + e2**2 * D**2).sqrt()) / (2 * D + 4))
    tensor = torch.tensor([M], dtype=dtype)
    for values in (tensor, tensor.numpy()):
        assert abs(HalfCauchy(eta).update(values, D).item() / exact - 1) < 16 * torch.finfo(dtype).eps


@given(v=powers_of_ten(-8, 8), alpha=parameters, beta=parameters, eta=parameters)
def test_log_densities_are_scipys(v, alpha, beta, eta):
    for hyperprior, expected in [
        (InverseGamma(alpha, beta), stats.invgamma.logpdf(v, alpha, scale=beta)),
        (HalfCauchy(eta), stats.halfcauchy.logpdf(math.sqrt(v), scale=eta)),
        (LogUniform(), stats.loguniform.logpdf(v, 1e-9, 1e9) - stats.loguniform.logpdf(1, 1e-9, 1e9)),
    ]:
        for value in (v, np.array(v), torch.tensor(v, dtype=torch.float64)):
            assert float(hyperprior.log_density(value)) == pytest.approx(expected, rel=1e-10, abs=1e-10)


@given(M=moments, D=counts)
def test_limits(M, D):
    log_uniform = LogUniform().update(M, D)
    assert math.isclose(InverseGamma(1e-25, 1e-25).update(M, D), log_uniform, rel_tol=1e-9)
    assert math.isclose(HalfCauchy(1e-15).update(M, D), log_uniform, rel_tol=1e-9)
    assert math.isclose(HalfCauchy(1e15).update(M, D), M / D, rel_tol=1e-9)


@given(D=counts, alpha=parameters, beta=parameters, eta=parameters)
def test_only_the_inverse_gamma_stays_above_zero(D, alpha, beta, eta):
    assert HalfCauchy(eta).update(0.0, D) == LogUniform().update(0.0, D) == 0
    assert InverseGamma(alpha, beta).update(0.0, D) > 0


@each_family
@each_dtype
@given(data=st.data())
def test_no_half_update_lowers_the_elbo(name, dtype, data):
    hyperprior = data.draw(FAMILIES[name])
    M_rows, n_out, lam, tau = draw_matrix(data, dtype)
    states = [(lam, tau)]
    for _ in range(3):
        lam = update_lam(hyperprior, M_rows, n_out, tau)
        states.append((lam, tau))
        tau = update_tau(hyperprior, M_rows, n_out, lam)
        states.append((lam, tau))
    terms = [elbo_terms(hyperprior, M_rows, n_out, *state) for state in states]
    for before, after in zip(terms, terms[1:], strict=False):
        # The ELBO is summed in float64, and an error at a peak costs only its square.
        assert after.sum() >= before.sum() - 1e-12 * (np.abs(before).sum() + n_out * len(lam))


@each_family
@pytest.mark.parametrize("prior", ["ard", "add"])
@given(data=st.data())
def test_ard_and_add_reach_the_peak_and_leave_the_other_factor(name, prior, data):
    hyperprior = data.draw(FAMILIES[name])
    M_rows, n_out, lam, tau = draw_matrix(data, torch.float64)
    if prior == "ard":
        tau = torch.ones_like(tau)
        learned, kept = em_update(prior, hyperprior, M_rows, n_out, lam, tau)
        M, D = M_rows.numpy(), n_out
    else:
        lam = torch.ones_like(lam)
        kept, learned = em_update(prior, hyperprior, M_rows, n_out, lam, tau)
        M, D = M_rows.sum().item(), n_out * len(lam)
    assert kept is (tau if prior == "ard" else lam)
    assert np.abs(slope(hyperprior, M, D, learned.log().numpy())).max() < 1e-10 * D


def test_a_fixed_prior_learns_nothing():
    lam, tau = torch.ones(3), torch.ones(1)
    new_lam, new_tau = em_update("fixed", LogUniform(), torch.full((3,), 7.0), 5, lam, tau)
    assert new_lam is lam and new_tau is tau


@each_dtype
@given(data=st.data())
def test_log_uniform_ard_add_is_ard_times_a_constant(dtype, data):
    M_rows, n_out, lam, tau = draw_matrix(data, dtype)
    tau = tau.clamp_max(10)  # keeps lam off its floor
    rho = len(lam) * (n_out + 2) / (len(lam) * n_out + 2)
    lam, tau = em_update("ard-add", LogUniform(), M_rows, n_out, lam, tau)
    assert lam.max() == 1
    assert_relative(lam * tau, rho * M_rows / (n_out + 2), rtol=16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["inverse-gamma", "half-cauchy"])
@given(data=st.data())
def test_proper_hyperpriors_are_not_rescaled(name, data):
    hyperprior = data.draw(FAMILIES[name])
    M_rows, n_out, lam, tau = draw_matrix(data, torch.float64)
    new_lam, new_tau = em_update("ard-add", hyperprior, M_rows, n_out, lam, tau)
    assert torch.equal(new_lam, update_lam(hyperprior, M_rows, n_out, tau))
    assert torch.equal(new_tau, update_tau(hyperprior, M_rows, n_out, new_lam))


@each_family
@each_prior
def test_stacked_fits_are_independent(name, prior):
    generator = torch.Generator().manual_seed(0)
    M_rows, lam, tau = (torch.randn(2, 3, n, generator=generator).exp() for n in (4, 4, 1))
    stacked = em_update(prior, HYPERPRIORS[name], M_rows, 5, lam, tau)
    for fit in np.ndindex(2, 3):
        alone = em_update(prior, HYPERPRIORS[name], M_rows[fit], 5, lam[fit], tau[fit])
        assert_relative((stacked[0][fit], stacked[1][fit]), alone, rtol=1e-6)


@each_family
@each_prior
def test_factors_stay_in_range_as_rows_die_and_revive(name, prior):
    lam, tau = torch.ones(3), torch.ones(1)
    for M_rows in ([0.0, 0.0, 0.0], [1e5, 1e-12, 0.0], [1e-30, 1e-30, 1e-30], [1.0, 1.0, 1e5]):
        for _ in range(50):
            lam, tau = em_update(prior, HYPERPRIORS[name], torch.tensor(M_rows), 50, lam, tau)
            variance = row_variance(lam, tau)
            assert variance.isfinite().all() and (variance >= VARIANCE_FLOOR).all()
            assert (lam > 0).all() and tau >= FACTOR_FLOOR


@each_family
@each_prior
def test_em_update_reads_no_value_and_passes_no_gradient(name, prior):
    M_rows = torch.ones(2, 4, device="meta", requires_grad=True)
    lam, tau = torch.ones(2, 4, device="meta"), torch.ones(2, 1, device="meta")
    for new, old in zip(em_update(prior, HYPERPRIORS[name], M_rows, 5, lam, tau), (lam, tau), strict=True):
        assert (new.shape, new.dtype, new.device, new.requires_grad) == (
            old.shape,
            old.dtype,
            old.device,
            False,
        )


@pytest.mark.parametrize(
    "hyperprior", [InverseGamma(np.float64(2), 1), HalfCauchy(np.float64(2)), LogUniform()]
)
@pytest.mark.parametrize(
    "value",
    [
        0.5,
        np.float32(0.5),
        np.ones(3, np.float32),
        np.ones((2, 3)),
        torch.ones(3),
        torch.ones(3, dtype=torch.float64),
        torch.ones(3, device="meta"),
    ],
)
def test_results_keep_type_precision_and_device(hyperprior, value):
    for result in (hyperprior.update(value, np.int64(7)), hyperprior.log_density(value)):
        assert type(result) is type(value)
        for attribute in ("dtype", "device", "shape"):
            assert getattr(result, attribute, None) == getattr(value, attribute, None)


@each_family
def test_group_sizes_may_be_an_array(name):
    update = HYPERPRIORS[name].update
    np.testing.assert_allclose(update(3.0, np.array([1, 50])), [update(3.0, 1), update(3.0, 50)])


@pytest.mark.parametrize("variance", [0.3, torch.tensor([[0.3], [2.0]])])
def test_gaussian_kl_is_torchs(variance):
    mu, logvar = torch.randn(2, 2, 3, generator=torch.Generator().manual_seed(0))
    q, p = torch.distributions.Normal(mu, (logvar / 2).exp()), torch.distributions.Normal(0, variance**0.5)
    assert_close(gaussian_kl(mu, logvar, variance), torch.distributions.kl_divergence(q, p))


@pytest.mark.parametrize("bad", [0, -1.0, math.nan, math.inf, "1", None, True])
@pytest.mark.parametrize(
    ("family", "parameter"), [(InverseGamma, "alpha"), (InverseGamma, "beta"), (HalfCauchy, "eta")]
)
def test_a_bad_parameter_is_named(family, parameter, bad):
    with pytest.raises(ValueError, match=f"^{parameter} "):
        family(**{parameter: bad})


@each_family
def test_bad_numbers_are_named(name):
    with pytest.raises(UserError, match="^M "):
        HYPERPRIORS[name].update(-1.0, 5)
    with pytest.raises(UserError, match="^D "):
        HYPERPRIORS[name].update(1.0, 0)
    with pytest.raises(UserError, match="^variance "):
        HYPERPRIORS[name].log_density(-2.0)


@pytest.mark.parametrize("bad", ["ARD", "", None, ["ard"], HalfCauchy])
def test_an_unknown_name_lists_the_choices(bad):
    with pytest.raises(UserError, match="ard-add"):
        check_prior(bad)
    with pytest.raises(UserError, match="ard-add"):
        em_update(bad, LogUniform(), torch.ones(2), 3, torch.ones(2), torch.ones(1))
    with pytest.raises(UserError, match="log-uniform"):
        as_hyperprior(bad)


def test_hyperpriors_are_frozen_values():
    own = HalfCauchy(0.1)
    assert as_hyperprior(own) is own
    assert {as_hyperprior(name) for name in FAMILIES} == {InverseGamma(1, 1), HalfCauchy(1), LogUniform()}
    with pytest.raises(dataclasses.FrozenInstanceError):
        own.eta = 2.0


def test_hyperpriors_import_without_torch():
    code = "import sys, add_nbs.priors.hyperpriors; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
