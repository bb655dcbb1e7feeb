# conda env create -f environment.yml && conda activate add-nbs && pip install --no-deps -e .
#
# For CUDA, replace pytorch-cpu with pytorch-gpu. Conda picks the build that suits the driver; to create the
# environment on a computer without one (a cluster's login node), set CONDA_OVERRIDE_CUDA to the driver's CUDA version.
name: add-nbs
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.13
  - pip
  - babel>=2.14
  - isodate>=0.7
  - jinja2>=3.1
  - joblib>=1.5
  - cloudpickle>=3
  - matplotlib-base>=3.8.4
  - numba>=0.61
  - numpy>=2.0
  - pandas>=2.2.2
  - pandas<3  # as ngboost needs; otherwise pip would replace it
  - platformdirs>=4
  - pooch>=1.8
  - psutil>=5.9
  - pyarrow>=17
  - pytorch-cpu>=2.11
  - safetensors>=0.4.4
  - scikit-learn>=1.6
  - scipy>=1.15
  - seaborn-base>=0.13
  - threadpoolctl>=3.5
  - tqdm>=4.66
  # for `add-nbs reproduce --scheduler`
  - distributed
  # for the notebooks and the tests
  - hypothesis
  - ipykernel
  - jupyterlab
  - mypy
  - polars
  - shap
  - statsmodels>=0.14
  - openpyxl>=3.1
  - pytest
  - pytest-xdist
  - ruff
  - setuptools>=77
  - sympy
  - xlwt
  - pip:
      - arviz-stats>=0.8
      - catboost>=1.2  # a peer in real-tables
      - chardet>=7.8
      - gymnasium>=1.0
      - jax  # a peer of `add-nbs bench`; conda's build needs another libabseil than its PyTorch
      - lifelines
      - nbdev>=3.3
      - fastcore<2.3.34  # that release breaks execnb 0.3.4, with which nbdev runs notebooks
      - ngboost>=0.5  # for the leaderboard
      - numpyro  # whose NUTS checks our sampler
      - onnx  # these three are for `to_onnx`
      - onnxruntime
      - onnxscript
      - python-calamine>=0.11
      - pytabkit>=1.8  # for RealMLP, a peer in real-tables
      - torch-pruning>=1.6
      - triton>=3.6; sys_platform == 'linux'  # for the GPU kernels, and their tests on the CPU
