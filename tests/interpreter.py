"""Triton's interpreter, in which the kernels run where there is no GPU."""

import os
from unittest import mock

import torch


def set_up_once_a_launch():
    """It redefines the whole language at every call of a jitted helper, which takes half of a kernel's time."""
    from triton.runtime import interpreter

    redefine, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def redefine_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            return redefine(function)

    def launch_afresh(*args, **kwargs):
        modules.clear()  # the last launch has put the language back
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = redefine_once, launch_afresh


def stock_kimi_linear():
    """Its module imports fla, whose kernels other tests interpret. Triton decides that as they are defined."""
    with mock.patch.dict(os.environ, {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}):
        from transformers import KimiLinearForCausalLM
    return KimiLinearForCausalLM
