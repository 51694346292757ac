"""Importing this does all that Serve's processes and a replica can do before they are forked."""

import transformers.models.auto.tokenization_auto  # noqa: F401

import serving.deploy.deployment  # noqa: F401
