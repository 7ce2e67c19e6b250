"""The training runs behind the published peaks that benchmarks/estimate.py compares with.

    estimate_programs.py MODEL BATCH [lora]

The image classifiers are the standard ImageNet architectures, written out so that torchvision
is not needed. The benchmark checks their sizes against the published ones.
"""

import sys

import torch
from torch import nn

STEPS = 4
RESNETS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3)}
DENSENETS = {"densenet121": (6, 12, 24, 16), "densenet169": (6, 12, 32, 32)}
VGGS = {"vgg11": (1, 1, 2, 2, 2), "vgg13": (2, 2, 2, 2, 2), "vgg16": (2, 2, 3, 3, 3)}
# The runs used flash attention over the whole sequence, so Mistral's window makes no mask.
LANGUAGE_MODELS = {
    "mistral": (4096, {"model_type": "mistral", "sliding_window": None}),
    "santacoder": (
        2048,
        {
            "model_type": "gpt_bigcode",
            **{"n_embd": 2048, "n_layer": 24, "n_head": 16, "n_positions": 2048},
            "vocab_size": 49280,
        },
    ),
}


def convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


def activated(channels):
    return nn.BatchNorm2d(channels), nn.ReLU(inplace=True)


def classifier(body, channels):
    stem = convolution(3, 64, 7, 2), *activated(64), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)
    return nn.Sequential(*stem, *body, *head)


class Residual(nn.Module):
    def __init__(self, inputs, width, outputs, stride):
        super().__init__()
        if outputs == width:
            first = convolution(inputs, width, 3, stride), *activated(width)
            last = convolution(width, outputs, 3)
        else:
            first = convolution(inputs, width, 1), *activated(width)
            first += convolution(width, width, 3, stride), *activated(width)
            last = convolution(width, outputs, 1)
        self.path = nn.Sequential(*first, last, nn.BatchNorm2d(outputs))
        projection = convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential(*projection) if inputs != outputs else nn.Identity()

    def forward(self, x):
        return self.path(x).add_(self.shortcut(x)).relu_()


def resnet(depths):
    body, channels = [], 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        outputs = width if depths == RESNETS["resnet18"] else 4 * width
        for block in range(depth):
            body.append(Residual(channels, width, outputs, 2 if stage and not block else 1))
            channels = outputs
    return classifier(body, channels)


class Dense(nn.ModuleList):
    def __init__(self, inputs, depth):
        super().__init__(
            nn.Sequential(
                *activated(c), convolution(c, 128, 1), *activated(128), convolution(128, 32, 3)
            )
            for c in range(inputs, inputs + 32 * depth, 32)
        )

    def forward(self, x):
        features = [x]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet(depths):
    body, channels = [], 64
    for stage, depth in enumerate(depths, 1):
        body += Dense(channels, depth), *activated(channels := channels + 32 * depth)
        if stage < len(depths):
            body += convolution(channels, channels := channels // 2, 1), nn.AvgPool2d(2)
    return classifier(body, channels)


def vgg(depths):
    layers, channels = [], 3
    for depth, width in zip(depths, (64, 128, 256, 512, 512), strict=True):
        for _ in range(depth):
            layers += nn.Conv2d(channels, channels := width, 3, padding=1), nn.ReLU(inplace=True)
        layers.append(nn.MaxPool2d(2))
    layers += nn.AdaptiveAvgPool2d(7), nn.Flatten()
    for inputs in (512 * 7 * 7, 4096):
        layers += nn.Linear(inputs, 4096), nn.ReLU(inplace=True), nn.Dropout()
    return nn.Sequential(*layers, nn.Linear(4096, 1000))


def train_classifier(name, batch):
    families = {resnet: RESNETS, densenet: DENSENETS, vgg: VGGS}
    model = next(build(sizes[name]) for build, sizes in families.items() if name in sizes).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    for _ in range(STEPS):
        images = torch.empty(batch, 3, 224, 224).cuda()
        loss = nn.functional.cross_entropy(model(images), torch.zeros(batch).long().cuda())
        optimizer.zero_grad(set_to_none=False)  # As PyTorch did when these were measured.
        loss.backward()
        optimizer.step()


def tune_language_model(name, batch, with_lora):
    import transformers

    length, settings = LANGUAGE_MODELS[name]
    config = transformers.AutoConfig.for_model(**settings, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable()
    if with_lora:
        import peft

        targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
        lora = peft.LoraConfig(r=16, lora_dropout=0.1, target_modules=targets)
        model = peft.get_peft_model(model, lora)
    model.cuda().train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights)
    for _ in range(STEPS):
        tokens = torch.randint(config.vocab_size, (batch, length)).cuda()
        model(input_ids=tokens, labels=tokens).loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    model_name, batch_size, *options = sys.argv[1:]
    if model_name in LANGUAGE_MODELS:
        tune_language_model(model_name, int(batch_size), "lora" in options)
    else:
        train_classifier(model_name, int(batch_size))
