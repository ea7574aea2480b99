"""Wiener models under `DataParallel`, `DistributedDataParallel` and FSDP."""

import copy
import os
import subprocess
import sys
import textwrap

import pytest
import tiny
import torch
from torch.distributed.fsdp._runtime_utils import _cast_buffers_to_dtype_and_device
from torch.testing import assert_close

from wiener_bert import AutoencoderConfig, TransformerAutoencoder, convert_bert, make_model


def replicate_module(module):
    """Build a replica as `torch.nn.parallel.replicate` does for each GPU: its weights are not parameters."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = None if child is None else replicate_module(child)
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter.clone())
    for name, buffer in module._buffers.items():
        setattr(replica, name, None if buffer is None else buffer.clone())
    return replica


@pytest.mark.parametrize(
    "model_class", [each for each in tiny.list_model_classes(tiny.TEXT_FAMILIES) if each.task], ids=tiny.get_test_id
)
def test_data_parallel_replica_matches_loss_and_gradients(model_class):
    model, inputs = tiny.build_model(model_class), tiny.make_inputs(model_class, labels=True)
    losses = model(**inputs).loss, replicate_module(model)(**inputs).loss
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, [*model.parameters()], allow_unused=True) for loss in losses))


@pytest.mark.parametrize("decoder", ["dense", "masked"])
def test_data_parallel_autoencoder_replica_matches_loss(decoder):
    model, images = TransformerAutoencoder(AutoencoderConfig(image_shape=(8, 8), decoder=decoder)), torch.rand(2, 8, 8)
    assert_close(replicate_module(model)(images).loss, model(images).loss)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("origin", ["converted", "copied", "loaded"])
def test_fsdp_buffer_cast_preserves_gains(dtype, origin, tmp_path):
    model = convert_bert(tiny.build_model(tiny.get_model_class(tiny.ENCODERS[0], "AutoModel"), wiener=False))
    model.save_pretrained(tmp_path)
    model = {"converted": model, "copied": copy.deepcopy(model), "loaded": model.from_pretrained(tmp_path)}[origin]
    batch, buffers = tiny.make_batch(), list(model.to(dtype).buffers())
    expected = model(**batch)[0]
    _cast_buffers_to_dtype_and_device(buffers, [dtype] * len(buffers), torch.device("cpu"))
    assert expected.isfinite().all()
    assert torch.equal(model(**batch)[0], expected)


@pytest.mark.slow
def test_two_process_update_matches_single_process_without_unpadding(tmp_path):
    model = make_model("TokenClassification", **tiny.SIZE, **tiny.NO_NOISE)
    inputs = tiny.make_inputs(type(model), (torch.arange(9) < torch.tensor([[9], [4], [7], [4]])).long(), labels=True)
    model.save_pretrained(tmp_path / "start")
    torch.save(
        [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)], tmp_path / "rows.pt"
    )
    script = """
        import torch, transformers, wiener_bert
        model = transformers.AutoModelForTokenClassification.from_pretrained("start")
        step = dict(max_steps=1, per_device_train_batch_size=2, optim="sgd", learning_rate=1.0, max_grad_norm=0)
        arguments = transformers.TrainingArguments("end", use_cpu=True, save_strategy="no", **step)
        assert arguments.world_size == 2
        trainer = transformers.Trainer(model, arguments, train_dataset=torch.load("rows.pt"))
        trainer.train()
        trainer.save_model()
        del trainer  # If it held the last reference to the group, it could deadlock with Gloo's threads.
        torch.distributed.destroy_process_group()
    """
    (tmp_path / "step.py").write_text(textwrap.dedent(script))
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *launch, "--local-addr=127.0.0.1", "step.py"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=300)
    trained = type(model).from_pretrained(tmp_path / "end")
    model.config.wiener_skip_work = False
    model(**inputs).loss.backward()
    for name, parameter in model.named_parameters():
        assert_close(parameter - trained.get_parameter(name), parameter.grad)
