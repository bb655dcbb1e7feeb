"""Break each closed-form update and Gibbs draw on purpose. Its own chapter must then fail one of its assertions.

The compiled copies of these formulas are held equal to them by the tests of the engines.
"""

import json
import sys
from pathlib import Path

TOP = Path(__file__).parents[1]
# For each module: a piece of its code, and a mistake in its place.
MISTAKES = {
    "priors.hyperpriors": [
        ("M + 2 * self.beta", "M + self.beta"),
        ("M + 2 * self.beta", "M + 2 / self.beta"),
        ("D + 2 * self.alpha + 2", "D + 2 * self.alpha - 2"),
        ("Values:\n        return M / (D + 2)", "Values:\n        return M / (D + 1)"),
        ("eta2 = self.eta**2", "eta2 = self.eta"),
        ("eta2 * D - M, eta2", "M - eta2 * D, eta2"),
        ("(abs(B) - B) / (2 * D + 4)", "(abs(B) - B) / (D + 2)"),
        ("2 * eta2 * m / (r", "eta2 * m / (r"),
    ],
    "priors.scales": [
        ("M_rows / tau, n_out", "M_rows * tau, n_out"),
        ("(M_rows / lam).sum", "(M_rows * lam).sum"),
        ("M_rows.shape[-1] * n_out", "n_out"),
        ("(tau * largest)", "(tau / largest)"),
    ],
    "priors.horseshoe": [
        ("v - m + math.log(b)", "v - m - math.log(b)"),
        ("2 * (v - m + math.log(b))", "2 * (v / 2 - m + math.log(b))"),
        ("- CAP_RATE * torch.exp", "- 1 / CAP_RATE * torch.exp"),
        ("2 * CAP_SHAPE * m", "CAP_SHAPE * m"),
        ("log_cap - _softplus", "log_cap + _softplus"),
        ("- m) / v.sqrt()", "- m) / v"),
    ],
    "networks.likelihoods": [
        ("a + n_rows / 2", "a + n_rows"),
        ("self.b * torch.exp(-self.log_variance)", "torch.exp(-self.log_variance) / self.b"),
    ],
    "converted.input_scales": [("torch.cat(Ms) / torch.cat(lams)", "torch.cat(Ms) * torch.cat(lams)")],
    "compact.imitation": [
        ("curvatures + 1 / lam", "curvatures + lam"),
        ("means**2 + variances", "means**2 - variances"),
    ],
    "sampling.gibbs": [
        ("Ladder(b, own=a)", "Ladder(1 / b, own=a)"),
        ("Ladder(b, a)", "Ladder(1 / b, a)"),
        ("Ladder(1 / b, [1.0], a)", "Ladder(b, [1.0], a)"),
        ("hyperprior.eta**-2", "hyperprior.eta**2"),
        ("counts / 2", "counts"),
        ("squares / 2", "squares"),
        ("gammas / (values", "gammas * (values"),
    ],
}


def code_of(module):
    """The code cells of the notebook that exports a module."""
    texts = (path.read_text("utf-8") for path in TOP.glob("nbs/**/*.ipynb"))
    (text,) = (text for text in texts if f'default_exp {module}"' in text)
    return ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]


def passes(cells):
    names = {"__name__": "__main__"}
    try:
        for cell in cells:
            exec(cell, names)
    except AssertionError:
        return False
    return True


def survivors(module):
    cells = code_of(module)
    assert passes(cells), f"{module} fails with no mistake in it"
    for right, wrong in MISTAKES[module]:
        broken = [cell.replace(right, wrong) if cell.startswith("#| export") else cell for cell in cells]
        assert broken != cells, f"{module} no longer has {right!r}"
        if passes(broken):
            yield f"{module}: no check notices {wrong!r} in place of {right!r}"


if __name__ == "__main__":
    modules = sys.argv[1:] or MISTAKES
    missed = [mistake for module in modules for mistake in survivors(module)]
    print(f"{sum(len(MISTAKES[module]) for module in modules)} mistakes were tried.")
    sys.exit("\n".join(missed) or 0)
