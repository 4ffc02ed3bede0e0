"""Classifiers: plain modules from images in [0, 1] to class scores."""

from unfooled.models.attention import RecurrentAttention
from unfooled.models.base import Architecture, Normalize
from unfooled.models.catalogue import ARCHITECTURES, build
from unfooled.models.convolutional import CNN, ResNet18, Table1CIFAR, Table1MNIST
from unfooled.models.wrappers import Prepared, Wrapper

__all__ = ["ARCHITECTURES", "CNN", "RecurrentAttention", "ResNet18", "Table1CIFAR", "Table1MNIST", "build"]
__all__ += ["Architecture", "Normalize", "Prepared", "Wrapper"]
