from torch import nn

from reid.losses import cross_entropy
from reid.methods import Method


class Small(Method):
    def __init__(self, settings, identities):
        super().__init__(settings, identities)
        self.network = nn.Conv2d(3, 8, 5, stride=4)
        self.classifier = nn.Linear(8, identities)

    def embed(self, images):
        return self.network(images).relu().mean((2, 3))

    def losses(self, images, labels):
        return {"identity": cross_entropy(self.classifier(self.embed(images)), labels)}
