"""Export small recurrent PyTorch models for the tests of `shrink-memory`; seeded weights.

    pip install torch onnx
    python models/recurrent/export_pytorch.py

Each takes `ids` (batch, sequence) below 50 and `lengths` (batch), and is written beside this file.
"""

from pathlib import Path

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

VOCABULARY, EMBEDDING, HIDDEN, CLASSES = 50, 6, 8, 3
BATCH = {0: "batch"}
SEQUENCE = {0: "batch", 1: "sequence"}


class PackedLstm(torch.nn.Module):
    """Classifies a sentence by the last states of two bidirectional layers."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, EMBEDDING)
        self.lstm = torch.nn.LSTM(EMBEDDING, HIDDEN, 2, batch_first=True, bidirectional=True)
        self.head = torch.nn.Linear(2 * HIDDEN, CLASSES)

    def forward(self, ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        words = self.embed(ids)
        packed = pack_padded_sequence(words, lengths, batch_first=True, enforce_sorted=False)
        last = self.lstm(packed)[1][0]
        return self.head(torch.cat([last[-2], last[-1]], dim=1))


class PackedGru(torch.nn.Module):
    """Tags every word, with a projection before the layers and a learnt initial state."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, EMBEDDING)
        self.project = torch.nn.Linear(EMBEDDING, HIDDEN)
        self.start = torch.nn.Parameter(torch.randn(2, 1, HIDDEN))
        self.gru = torch.nn.GRU(HIDDEN, HIDDEN, 2, batch_first=True)
        self.head = torch.nn.Linear(HIDDEN, CLASSES)

    def forward(self, ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        words = self.project(self.embed(ids)).relu()
        packed = pack_padded_sequence(words, lengths, batch_first=True, enforce_sorted=False)
        states = self.gru(packed, self.start.expand(-1, ids.shape[0], -1).contiguous())[0]
        return self.head(pad_packed_sequence(states, batch_first=True)[0]).log_softmax(-1)


class ScriptedLoop(torch.nn.Module):
    """A gated cell in a scripted loop, which blends by a mask and stacks every step's state."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, EMBEDDING)
        self.cell = torch.nn.Linear(EMBEDDING + HIDDEN, 2 * HIDDEN)
        self.hidden = HIDDEN

    def forward(self, ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        words = self.embed(ids)
        state = torch.zeros(ids.shape[0], self.hidden)
        states = []
        for step in range(ids.shape[1]):
            both = self.cell(torch.cat([words[:, step], state], dim=1))
            gate = both[:, : self.hidden].sigmoid()
            fresh = gate * both[:, self.hidden :].tanh() + (1 - gate) * state
            mask = (lengths > step).float().unsqueeze(1)
            state = mask * fresh + (1 - mask) * state
            states.append(state)
        return torch.stack(states, dim=1)


def export(name: str, module: torch.nn.Module, output_axes: dict[int, str]) -> None:
    torch.onnx.export(
        module.eval(),
        (torch.randint(VOCABULARY, (3, 9)), torch.tensor([4, 9, 2])),
        str(Path(__file__).with_name(f"{name}.onnx")),
        input_names=["ids", "lengths"],
        output_names=["result"],
        dynamic_axes={"ids": SEQUENCE, "lengths": BATCH, "result": output_axes},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    export("packed_lstm", PackedLstm(), BATCH)
    export("packed_gru", PackedGru(), SEQUENCE)
    export("scripted_loop", torch.jit.script(ScriptedLoop()), SEQUENCE)
