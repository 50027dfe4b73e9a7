"""Check and time everything on a GPU, with no network and no data: the encoders have real sizes and random weights.

Without a GPU it is rehearsed on the CPU with tiny encoders, which tests this script and says nothing of any GPU.
"""

import io
import json
import logging
import os
import statistics
import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import torch
import transformers

import qmtl
from benchmarks import training, tuning
from benchmarks.common import report, scratch, seconds
from qmtl import console, hardware
from tests import made_up, made_up_encoders
from tests.conftest import fit, set_up
from tests.test_resuming import interrupt, outcome
from tests.test_training import demo_table

DEVICE = hardware.default_device()
REAL = DEVICE.type == "cuda"
SPEED_UP, MEMORY = 3, 40e9
ALL_THREE = "--encoders.tuning.modalities=[text, audio, vision]"


def encoders():
    """Flags for RoBERTa-base, whisper-tiny and dinov2-small, and the folder of a decoder."""
    folder, save = scratch(), made_up_encoders.save
    tiny = {} if REAL else {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    made_up.text_encoder(folder / "text")  # for its tokenizer
    save(folder / "text", "roberta", pad_token_id=0, max_position_embeddings=514, **tiny)
    whisper = {"d_model": 384, "encoder_layers": 4, "encoder_attention_heads": 6, "encoder_ffn_dim": 1536}
    made_up_encoders.whisper(folder / "audio", **whisper if REAL else {"seconds": 2})
    side = 224 if REAL else 28
    transformers.ViTImageProcessorPil(size={"height": side, "width": side}).save_pretrained(folder / "vision")
    save(folder / "vision", "dinov2", **tiny or {"hidden_size": 384, "num_attention_heads": 6}, image_size=side)
    flags = [f"--encoders.{name}.name={folder / name}" for name in ("text", "audio", "vision")]
    return flags, str(folder / "text"), made_up_encoders.decoder(folder / "decoder", "qwen2")


def gradients_match_the_cpus(flags):
    job = set_up("--config=demo", "--data.batch_size=2", *flags)
    module, batch, found = job.module.eval(), next(iter(job.data.train_dataloader())), []
    for device in (hardware.CPU, DEVICE):
        module.to(device).zero_grad()
        module.objective(module.model(moved := batch.to(device)), moved).backward()
        found.append(torch.cat([value.grad.flatten().cpu() for value in module.parameters() if value.grad is not None]))
    error = (found[0] - found[1]).norm() / found[0].norm()
    assert error < 1e-2, f"they differ by {error:.1e}"  # cuDNN convolves in TF32


def a_step_never_waits(flags):
    job = set_up("--config=demo", *flags)
    module, batch = job.module.to(DEVICE), next(iter(job.data.train_dataloader()))
    for mode in ("default", "error"):  # the first step loads kernels
        if REAL:
            torch.cuda.set_sync_debug_mode(mode)
        try:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=REAL and hardware.has_bfloat16(DEVICE)):
                output = module.model(moved := batch.to(DEVICE))
            module.objective(output, moved).backward()
        finally:
            if REAL:
                torch.cuda.set_sync_debug_mode("default")


def resumes_exactly_and_predicts_as_the_cpu(flags):
    whole, resumed, tested = scratch(), scratch(), scratch()
    job = ["--config=demo", *flags, "--trainer.max_epochs=2", "--data.batch_size=4", "--report=false"]
    job += ["--trainer.callbacks+=tests.test_resuming.SignalAt"]
    scores = fit(whole, *job)
    interrupt(resumed, job, "step", 3)
    fit(resumed, *job)
    assert outcome(whole) == outcome(resumed), "the resumed run differs"
    again = fit(tested, "--config=demo", "--report=false", command=("test", whole))
    np.testing.assert_allclose(again["test/nll"], scores["test/nll"], rtol=1e-4)
    on_cpu, here = (
        [list(row["emotion"]["probabilities"].values()) for row in qmtl.load(whole, device).stream(demo_table())]
        for device in ("cpu", DEVICE.type)
    )
    np.testing.assert_allclose(here, on_cpu, atol=0.02)


def meld_llm_fits(folder):
    if REAL:
        assert torch.cuda.get_device_properties(DEVICE).total_memory > 0.95 * MEMORY, "this GPU has under 40 GB"
        made_up_encoders.byte_tokenizer(folder := scratch())
        with DEVICE:
            made_up_encoders.save(folder, "qwen2", torch.bfloat16, **made_up_encoders.QWEN_7B)
        torch.cuda.reset_peak_memory_stats()
    # Nine of these dialogues have about as many tokens as MELD's six longest.
    data, run = made_up.meld(scratch(), (36, 2, 2), lengths=(29, 29)), scratch()
    job = ["--config=meld-llm", f"--data.root={data}", f"--encoders.text.name={folder}", "--trainer.max_epochs=2"]
    assert np.isfinite(fit(run, *job, "--data.batch_size=9", "--report=false")["val/nll"])
    stored = max(path.stat().st_size for path in run.glob("checkpoints/*.ckpt"))
    peak = torch.cuda.max_memory_allocated() if REAL else 0
    epoch = json.loads((run / "timing.json").read_text())["epoch_seconds"][-1]
    report("  4 steps", epoch, note=f"{peak / 1e9:.1f} GB on the GPU, a checkpoint of {stored / 1e9:.2f} GB")
    assert peak < 0.9 * MEMORY
    assert stored < 1.5e9


def tuning_is_fast(encoder):
    comments = tuning.made_up_comments(3200 if REAL else 64)
    tuning.Contest(comments[:64], [], "{text}", 32, 32, encoder=encoder).run("  warming up")
    ours, theirs = tuning.Contest(comments, [], "{text}", 32, 32, encoder=encoder).run("  a LoRA epoch of single turns")
    assert not REAL or theirs / ours >= SPEED_UP, f"under {SPEED_UP} times as fast"


def frozen_training_is_fast(encoder):
    job, ours, _ = training.fitted(f"--encoders.text.name={encoder}")
    stock = statistics.median(map(seconds, [training.stock_epoch(job)] * 3))
    report("  an epoch of frozen MELD", ours, stock, "stock Lightning")
    assert not REAL or stock / ours >= SPEED_UP, f"under {SPEED_UP} times as fast"


def main():
    print(torch.cuda.get_device_name(DEVICE) if REAL else "No GPU: rehearsing on the CPU, with tiny encoders")
    os.environ.pop("QMTL_TEST_DATA", None)
    os.environ["QMTL_CACHE"] = str(scratch())
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    flags, text, decoder = encoders()
    lora, full = (
        [*flags, "--config=tuned", f"--encoders.tuning.method={name}", ALL_THREE] for name in ("lora", "full")
    )
    setups = {
        "frozen": flags,
        "LoRA": lora,
        "full": [*full, "--model.encoder_learning_rate=2e-5"],
        "decoder": [*lora, f"--encoders.text.name={decoder}", "--encoders.tuning.checkpointing=true"],
    }
    for_each = (gradients_match_the_cpus, a_step_never_waits, resumes_exactly_and_predicts_as_the_cpu)
    checks = [(check, name, setup) for name, setup in setups.items() for check in for_each]
    checks += [(meld_llm_fits, "", decoder), (tuning_is_fast, "", text), (frozen_training_is_fast, "", text)]
    failed = [name for check, name, given in checks if not passes(check, name, given)]
    if failed:
        sys.exit(f"{len(failed)} of {len(checks)} checks failed")


def passes(check, name, given):
    """One failure does not hide the rest, since a GPU's queue is long."""
    what, log = f"{check.__name__.replace('_', ' ')} {name}", io.StringIO()
    try:
        with console.quiet(), redirect_stdout(log), redirect_stderr(log):
            elapsed = seconds(lambda: check(given))
    except Exception:
        print(f"FAILED: {what}\n{log.getvalue()[-1000:]}\n{traceback.format_exc()}", flush=True)
        return False
    report(what, elapsed, note="ok")
    return True
