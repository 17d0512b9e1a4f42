"""Proves that no perturbation within a radius changes a classifier's answer.

`network.py` rewrites a model as affine layers and ReLUs, and `proof.py` tries each method on it.
`smoothing.py` certifies a majority vote under noise instead, which needs only the model's answers.
"""
