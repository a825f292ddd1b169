"""On one machine, the release and today's package train a spec to the same bits."""

TRAIN = """
import hashlib, torch
from flatsharp.training import Circles, Images, RunSpec, ToyData, train

torch.set_num_threads(1)
base = RunSpec(Images("digits", train_per_class=5), "resnet18", 4, 3, 20, 0.03, seed=1)
for spec in [
    base,
    base.replace(augment=True, rho=0.05, weight_decay=5e-4, schedule="cosine"),
    base.replace(model="vgg19", rho=0.1, sam_batch_norm="both_passes", label_noise=0.5),
    base.replace(model="vit", width=8, schedule="cosine_per_batch", precision="bfloat16"),
    base.replace(epochs=20, batch_size=5, stop_at_loss=1.8),
    base.replace(stop_at_loss=1e-9),
    RunSpec(Circles(0.5), "mlp", 8, 3, 5, 0.01),
    RunSpec(ToyData("booth", 16, True), "mlp", 8, 99, 16, 0.01, 0, "adam", stop_at_loss=0.5),
]:
    trained = train(spec, torch.device("cpu"))
    content = b"".join(k.encode() + v.numpy().tobytes() for k, v in trained.weights.items())
    print(spec.run_id, trained.outcome, trained.epochs, hashlib.sha256(content).hexdigest())
"""


def test_short_runs_keep_their_ids_and_their_bits(both_versions):
    before, after = both_versions(TRAIN)
    assert len(set(before.splitlines())) == 8
    assert after == before
