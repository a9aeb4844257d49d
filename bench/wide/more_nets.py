"""A second set of networks for wide.py, from other families than those of nets.py."""

import torch
import torch.nn.functional as F
import transformers as hf
from nets import SQUARE, Call, Net, conv, first, recurrent, speech, text, vision
from torch import nn


class UNet(nn.Module):
    """A segmenter in two or three dims, with instance norms and transposed convolutions."""

    def __init__(self, dims, widths):
        super().__init__()
        kinds = {
            2: (nn.Conv2d, nn.ConvTranspose2d, nn.InstanceNorm2d, F.max_pool2d),
            3: (nn.Conv3d, nn.ConvTranspose3d, nn.InstanceNorm3d, F.max_pool3d),
        }
        plain, transposed, norm, self.pool = kinds[dims]

        def pair(a, b):
            layers = [(plain(c, b, 3, 1, 1), norm(b, affine=True), nn.LeakyReLU()) for c in (a, b)]
            return nn.Sequential(*layers[0], *layers[1])

        self.down = nn.ModuleList(pair(a, b) for a, b in zip([3, *widths], widths))
        self.grow = nn.ModuleList(transposed(2 * c, c, 2, 2) for c in widths[-2::-1])
        self.up = nn.ModuleList(pair(2 * c, c) for c in widths[-2::-1])
        self.leave = plain(widths[0], 4, 1)

    def forward(self, x):
        skips = []
        for stage in self.down:
            skips.append(x := stage(self.pool(x, 2) if skips else x))
        for grow, stage, skip in zip(self.grow, self.up, skips[-2::-1]):
            x = stage(torch.cat([grow(x), skip], 1))
        return self.leave(x)


class Vocoder(nn.Module):
    """Transposed and dilated convolutions in one dim, in the HiFi-GAN manner."""

    def __init__(self):
        super().__init__()
        self.enter, self.leave = nn.Conv1d(80, 256, 7, 1, 3), nn.Conv1d(32, 1, 7, 1, 3)
        steps = [(256, 8), (128, 8), (64, 4)]
        self.ups = nn.ModuleList(nn.ConvTranspose1d(c, c // 2, 2 * s, s, s // 2) for c, s in steps)
        self.blocks = nn.ModuleList(
            nn.ModuleList(nn.Conv1d(c // 2, c // 2, k, 1, d * (k // 2), d) for k, d in [(3, 1), (7, 3), (11, 5)])
            for c, _ in steps
        )

    def forward(self, x):
        x = self.enter(x)
        for up, block in zip(self.ups, self.blocks):
            x = up(F.leaky_relu(x, 0.1))
            for layer in block:
                x = x + layer(F.leaky_relu(x, 0.1))
        return self.leave(F.leaky_relu(x)).tanh()


class Excited(nn.Module):
    """An inverted residual with a squeeze-and-excitation gate, in the EfficientNet manner."""

    def __init__(self, a, b, k, stride):
        super().__init__()
        wide = 6 * a
        depthwise = nn.Conv2d(wide, wide, k, stride, k // 2, groups=wide, bias=False)
        self.body = nn.Sequential(conv(a, wide), depthwise, nn.BatchNorm2d(wide), nn.SiLU())
        self.gate = nn.Sequential(nn.Conv2d(wide, a // 4, 1), nn.SiLU(), nn.Conv2d(a // 4, wide, 1), nn.Sigmoid())
        self.leave, self.keeps = nn.Sequential(nn.Conv2d(wide, b, 1), nn.BatchNorm2d(b)), a == b and stride == 1

    def forward(self, x):
        y = self.body(x)
        y = self.leave(y * self.gate(y.mean((2, 3), keepdim=True)))
        return x + y if self.keeps else y


def efficientnet():
    stages = [(16, 24, 3, 2), (24, 24, 3, 1), (24, 40, 5, 2), (40, 40, 5, 1), (40, 80, 3, 2), (80, 80, 3, 1)]
    stages += [(80, 112, 5, 1), (112, 112, 5, 1), (112, 192, 5, 2), (192, 192, 5, 1)]
    head = [conv(192, 1280), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    return vision(nn.Sequential(conv(3, 16, 3, 2), *(Excited(*stage) for stage in stages), *head), SQUARE)


class Recommender(nn.Module):
    """Embedding bags, their pairwise products and two small MLPs, in the DLRM manner."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(200_000, 64)
        self.bottom = nn.Sequential(nn.Linear(13, 512), nn.ReLU(), nn.Linear(512, 64), nn.ReLU())
        self.top = nn.Sequential(
            nn.Linear(27 * 27 + 64, 512), nn.ReLU(), nn.Linear(512, 255), nn.ReLU(), nn.Linear(255, 1)
        )

    def forward(self, dense, ids):
        x = self.bottom(dense)
        features = torch.cat([x[:, None], self.table(ids).mean(2)], 1)
        return self.top(torch.cat([x, (features @ features.transpose(1, 2)).flatten(1)], 1))


def recommender():
    def make(batch):
        return torch.randn(batch, 13), torch.randint(200_000, (batch, 26, 4))

    return Net(Recommender(), make, [{0: "batch"}] * 2, [(64,), (8192,)], (3,))


def volumes():
    axes = {0: "batch", 2: "depth", 3: "height", 4: "width"}
    sizes = [(1, 32, 32, 32), (2, 96, 96, 96)]
    return Net(UNet(3, [16, 32, 64, 128]), lambda b, *size: (torch.randn(b, 3, *size),), [axes], sizes, (2, 32, 32, 32))


def spectrograms():
    sizes = [(1, 100), (8, 800)]
    return Net(Vocoder(), lambda b, n: (torch.randn(b, 80, n),), [{0: "batch", 2: "frames"}], sizes, (2, 50))


def resnext():
    import torchvision

    return vision(torchvision.models.resnext50_32x4d(), [(1, 224, 224), (32, 224, 224)])


def mobilevit():
    net = hf.MobileViTForImageClassification(hf.MobileViTConfig(initializer_range=0.05))
    return vision(Call(net, first), [(1, 256, 256), (32, 256, 256)], any_size=False)


def marian():
    sides = {"layers": 3, "attention_heads": 8, "ffn_dim": 2048}
    config = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in sides.items()}
    net = hf.MarianMTModel(hf.MarianConfig(d_model=512, activation_function="swish", use_cache=False, **config))

    def make(batch, seq, out):
        source, target = (torch.randint(100, 9000, (batch, length)) for length in (seq, out))
        return source, torch.ones_like(source), target

    axes = [{0: "batch", 1: name} for name in ("seq", "seq", "out")]
    return Net(Call(net, first), make, axes, [(1, 40, 30), (32, 100, 90)], (2, 20, 17))


def conformer():
    sizes = {"num_hidden_layers": 3, "hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048}
    net = hf.Wav2Vec2ConformerModel(hf.Wav2Vec2ConformerConfig(feat_extract_norm="layer", **sizes))
    return speech(net, [(1, 48000), (8, 160000)])


def timesformer():
    net = hf.TimesformerModel(hf.TimesformerConfig(num_hidden_layers=2))
    return Net(Call(net, first), lambda b: (torch.randn(b, 8, 3, 224, 224),), [{0: "batch"}], [(1,), (8,)], (2,))


NETS = {
    "t5": lambda: text(
        hf.T5EncoderModel(hf.T5Config(feed_forward_proj="gated-gelu", d_ff=1024)), [(1, 128), (16, 512)]
    ),
    "gpt2": lambda: text(hf.GPT2Model(hf.GPT2Config(n_layer=6, use_cache=False)), [(1, 128), (8, 1024)]),
    "wav2vec2": lambda: speech(hf.Wav2Vec2Model(hf.Wav2Vec2Config(num_hidden_layers=6)), [(1, 48000), (8, 160000)]),
    "segformer": lambda: vision(
        Call(hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=150)), first),
        [(1, 256, 256), (8, 512, 512)],
    ),
    "efficientnet": efficientnet,
    "unet": lambda: vision(UNet(2, [32, 64, 128, 256]), [(1, 128, 128), (8, 512, 512)]),
    "unet3d": volumes,
    "vocoder": spectrograms,
    "recommender": recommender,
    "gru": lambda: recurrent(nn.GRU, 80, [(1, 300), (64, 300)], hidden_size=512, num_layers=2),
    "resnext": resnext,
    "mobilevit": mobilevit,
    "marian": marian,
    "conformer": conformer,
    "timesformer": timesformer,
}
