"""A grid search and a comparison of two learners, run unchanged on a Dask cluster."""

import argparse

import joblib
from _common import parse_arguments
from dask.distributed import Client
from sklearn.datasets import load_digits, load_wine
from sklearn.model_selection import GridSearchCV

from tinygrad_ml import stats
from tinygrad_ml.estimators import DecisionTree, GaussianBayes


def run_search(x, y, n_jobs):
    grid = {"pruning": ["bound", "chi-squared", "validation"], "min_samples_leaf": [1, 5]}
    search = GridSearchCV(DecisionTree(), grid, n_jobs=n_jobs).fit(x, y)
    comparison = stats.compare_learners(
        GaussianBayes(), DecisionTree(), x, y, random_state=0, n_jobs=n_jobs
    )
    return search.best_params_, comparison


def create_client(address):
    if address:
        return Client(address)
    local_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    return Client(n_workers=2, threads_per_worker=1, **local_options)


# Worker processes import this file, and must not start clusters of their own.
if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--scheduler", help="your cluster's address (default: two local workers)")
    args = parse_arguments(__doc__, parser)
    x, y = (load_wine if args.quick else load_digits)(return_X_y=True)

    with create_client(args.scheduler), joblib.parallel_config(backend="dask"):
        best_params, comparison = run_search(x, y, n_jobs=-1)
    print(f"The best tree has {best_params}.")
    print(f"Gaussian Bayes against the default tree: {comparison}")
    is_equal = (best_params, comparison) == run_search(x, y, n_jobs=1)
    print(f"A serial run gives the same results: {is_equal}")
