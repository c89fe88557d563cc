"""A TorchDevice whose card is the CPU executor, and whose tensors are the CPU's."""

import functools

import torch

from dragonrt.torch.device import TensorReaders, Tensors, TorchDevice


class _StandIn(TorchDevice):
    def __init__(self, executor):
        super().__init__(executor, torch.device("cpu"))
        self.readers = TensorReaders(_TensorsOn(self))
        self._storages = []

    def on(self, stream):
        return self.card.on(stream)

    def current_stream(self):
        return None

    def empty(self, shape, dtype):
        address, x = super().empty(shape, dtype)
        x.untyped_storage().fill_(0xFF)  # reads as NaN
        return address, self.admit(x)

    def scratch(self, size):
        return self.card.scratch(size)  # PyTorch aligns less on the CPU than on a card

    def forget_tensors(self):
        for storage in self._storages:
            self.card.allocations.pop(storage.data_ptr(), None)
        self._storages.clear()

    def admit(self, x):
        """The executor refuses memory that it has not heard of."""
        storage = x.untyped_storage()
        self._storages.append(storage)
        self.card.allocations[storage.data_ptr()] = storage.data_ptr() + storage.nbytes()
        return x


class _TensorsOn(Tensors):
    def __init__(self, stand_in):
        self._stand_in = stand_in

    def read(self, x, facts):
        return super().read(self._stand_in.admit(x), facts)

    def device(self, index):
        return self._stand_in


stand_in_for = functools.cache(_StandIn)
