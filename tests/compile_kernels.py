"""Compile each kernel into numba's cache. Otherwise the test processes would compile it side by side."""

from engine_checks import some_data

from add_nbs import BayesResNet, BNNRegressor, HorseshoeNet
from add_nbs.baselines.dropout import DropoutNet
from add_nbs.baselines.vmg import VMGNet
from add_nbs.training.schedules import Schedule
from add_nbs.training.train import train

if __name__ == "__main__":
    for net in (BayesResNet(5), HorseshoeNet(5), DropoutNet(5, 8), VMGNet(5, 70, 8)):
        train(net, some_data(), Schedule(1), engine="fused")
    for inference in ("sampled", "variational"):
        BNNRegressor(members=1, steps=100, inference=inference).fit(x := some_data().x, x[:, 0]).predict(x)
