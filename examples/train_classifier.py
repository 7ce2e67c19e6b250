"""An ordinary training script, which knows nothing of gputrim. Size it with no GPU:

gputrim estimate -- python examples/train_classifier.py --batch 128
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

LENGTH, VOCABULARY, WIDTH, CLASSES = 256, 30_000, 768, 10


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 12)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens)).mean(1))


def random_data(samples):
    tokens = torch.randint(VOCABULARY, (samples, LENGTH))
    return TensorDataset(tokens, torch.randint(CLASSES, (samples,)))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch", type=int, default=32)
    batch = parser.parse_args().batch
    training = DataLoader(random_data(20_000), batch, shuffle=True, num_workers=4, pin_memory=True)
    validation = DataLoader(random_data(2_000), 4 * batch)
    model = Classifier().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    for epoch in range(30):
        model.train()
        for tokens, labels in training:
            with torch.autocast("cuda", torch.bfloat16):
                loss = nn.functional.cross_entropy(model(tokens.cuda()), labels.cuda())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        model.eval()
        correct = 0
        with torch.no_grad():
            for tokens, labels in validation:
                correct += (model(tokens.cuda()).argmax(1).cpu() == labels).sum().item()
        print(f"epoch {epoch}: loss {loss.item():.3f}, {correct} correct")
        torch.save(model.state_dict(), "classifier.pt")


if __name__ == "__main__":
    main()
