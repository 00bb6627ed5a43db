"""Print a model's classes, and the function that loads it."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from crosstrain.port.lengths import Free
from crosstrain.port.printing.arguments import ABSENT, Reference
from crosstrain.port.printing.classes import Class, classes_of
from crosstrain.port.printing.factories import with_factories, with_notes
from crosstrain.port.printing.forward import forward_body
from crosstrain.port.printing.modules import Module
from crosstrain.port.printing.runs import written_out
from crosstrain.port.printing.snippets import module_text, snippet_names
from crosstrain.port.program import Value
from crosstrain.port.starts import Tensor
from crosstrain.port.syntax import (
    REQUIRED,
    Setting,
    code,
    comment,
    docstring,
    literal,
    replaced,
    statements,
    text_of,
    unique,
    walk,
)
from crosstrain.port.targets.target import Target


@dataclass(frozen=True)
class Printer:
    model: Module
    target: Target
    description: str
    """The model's docstring."""
    checks_size: bool = False
    """Whether it must refuse other sizes, at which it would not compute what the source does."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {
            ".".join(path): x for path, x in self.model.named_tensors(self.target.sequence_part)
        }

    def text(self, heading: str, loads: bool = True) -> str:
        taken = snippet_names(self.target) | {"load"}
        classes = classes_of(self.model, self.target, taken)
        tree = [self._class(each) for each in classes]
        tree = [*with_factories(tree, taken, self.target), *tree]
        with_notes(tree, self.target)
        if loads:
            tree.append(self._loading(classes[-1].name))
        return module_text(heading, map(text_of, tree), self.target)

    def _class(self, own: Class) -> ast.stmt:
        target, is_model = self.target, own.module is self.model
        base = target.base if not (is_model and target.name == "keras") else "keras.Model"
        kept: dict[str, str] = {}
        if own.module.is_sequence:
            made = _resolved(code(target.sequence_form, items=own.made[""]))
            base, methods = text_of(made.func), []
            body = statements("super().__init__()")
            body[0].value.args = made.args  # type: ignore[attr-defined]
        else:
            methods = [self._forward(own, kept)]
            body = [] if target.takes_rngs else statements("super().__init__()")
            body += (target.assignment(name, ast.Name(each)) for each, name in kept.items())
            read = {each.attr for each in walk(methods[0]) if isinstance(each, ast.Attribute)}
            body += (target.assignment(k, code(x)) for k, x in target.state.items() if k in read)
            body += (target.assignment(name, _resolved(made)) for name, made in own.made.items())
        if is_model:
            body += _resolved(target.closing(self.tensors))
            methods += filter(None, [target.penalty(self.tensors)])
        has_options = target.name == "keras" and is_model
        if has_options:
            body[0] = statements("super().__init__(**kwargs)")[0]
        if len(body) > (not target.takes_rngs) or target.takes_rngs or own.module.is_sequence:
            methods.insert(0, self._constructor(own, body or [ast.Pass()], has_options))
        decorators = [code("keras.saving.register_keras_serializable()")] if has_options else []
        heading = [docstring(self.description)] if is_model else []
        return ast.ClassDef(own.name, [code(base)], [], [*heading, *methods], decorators)

    def _constructor(self, own: Class, body: list[ast.stmt], has_options: bool) -> ast.stmt:
        function: Any = statements("def __init__(self) -> None: pass")[0]
        arguments = function.args
        for each in own.arguments:
            arguments.args.append(ast.arg(each.name, _annotation(each.values)))
            arguments.defaults += [] if each.default is REQUIRED else [literal(each.default)]
        if self.target.takes_rngs:
            arguments.kwonlyargs, arguments.kw_defaults = (
                [ast.arg("rngs", code("nnx.Rngs"))],
                [None],
            )
        arguments.kwarg = ast.arg("kwargs", code("Any")) if has_options else None
        function.body = body
        return function

    def _forward(self, own: Class, kept: dict[str, str]) -> ast.stmt:
        """`kept` gets the attribute for each argument, or term of them, that the pass reads."""
        target, module, is_model = self.target, own.module, own.module is self.model

        def read(setting: Setting, expression: ast.expr) -> ast.expr:
            text = text_of(expression)
            name = text if text.isidentifier() else setting.role
            name = unique(
                f"has_{name}" if name in own.made else name,
                {*own.made, *target.reserved, *kept.values()},
            )
            return ast.Attribute(ast.Name("self"), kept.setdefault(text, name))

        names = dict(zip(module.inputs, module.arguments, strict=True))
        body = forward_body(own.steps, names, target.is_training, partial(_resolved, read=read))
        arguments = [ast.arg(name, code(self._type(x))) for x, name in names.items()]
        if is_model and self.checks_size:
            body[:0] = (_size_check(name, x) for x, name in names.items() if x.rank > 1)
        if is_model and target.name == "keras" and len(arguments) > 1:
            body.insert(
                0, ast.Assign([ast.Tuple([*map(ast.Name, names.values())])], ast.Name("inputs"))
            )
            arguments = [ast.arg("inputs", code(f"list[{target.tensor_type}]"))]
        function: Any = statements(f"def {target.forward}(self): pass")[0]
        function.args.args += arguments
        function.body, function.returns = body, code(self._returned(body))
        reads_mode = any(re.search(r"\btraining\b(?!=)", text_of(each)) for each in body)
        if target.name == "keras" and (is_model or reads_mode):
            function.args.args.append(ast.arg("training", code("bool")))
            function.args.defaults.append(literal(False))
            body[:0] = [] if reads_mode else [comment("Keras hands `training` on to the layers.")]
        return function

    def _type(self, x: Value) -> str:
        return {"size": "int", "layer": self.target.base}.get(x.dtype, self.target.tensor_type)

    def _returned(self, body: Sequence[ast.stmt]) -> str:
        returns = (e.value for each in body for e in walk(each) if isinstance(e, ast.Return))
        kinds = {type(ast.parse(text_of(each), mode="eval").body) for each in returns if each}
        tensor = self.target.tensor_type
        forms = {ast.Tuple: f"tuple[{tensor}, ...]", ast.Dict: f"dict[str, {tensor}]"}
        return " | ".join(sorted({forms.get(each, tensor) for each in kinds}))

    def _loading(self, name: str) -> ast.stmt:
        examples = [
            code(
                "np.zeros(shape, dtype)",
                shape=literal((1, *map(_first, x.shape[1:]))),
                dtype=_DTYPES[x.dtype],
            )
            for x in self.model.inputs
        ]
        parts = {
            "Model": ast.Name(name),
            "example": examples[0] if len(examples) == 1 else examples,
        }
        function: Any = statements("def load(path: Path = WEIGHTS) -> Model: pass", **parts)[0]
        function.body = [
            docstring("Make the model, with its weights."),
            *statements(self.target.loading, **parts),
        ]
        if self.target.name == "keras":
            if any(step.training and step.member for step in self.model.steps):
                function.body[2].value.keywords = [ast.keyword("training", literal(True))]
            function.body.insert(2, comment("Keras makes its weights in the first call."))
        return function


_DTYPES = {"float": "float32", "int": "int32", "bool": "bool"}


def _first(length: Any) -> int:
    return length.samples[0] if isinstance(length, Free) else length


def _size_check(name: str, x: Value) -> ast.stmt:
    shape = x.shape[1:]
    message = literal(f"this port is for {name} of {' x '.join(map(str, shape))}, after the batch")
    template = "if tuple(x.shape[1:]) != shape:\n raise ValueError(message)"
    return statements(template, x=ast.Name(name), shape=literal(shape), message=message)[0]


def _annotation(values: Sequence[Any]) -> ast.expr:
    names = {
        type(each).__name__.replace("NoneType", "None") for each in values if each is not ABSENT
    }
    return code(
        " | ".join(
            sorted(names - {"int"} if "float" in names else names, key=lambda e: (e == "None", e))
        )
    )


def _resolved(tree: Any, read: Any = lambda _, expression: expression) -> Any:
    """Write a tree's settings as their literals or expressions, and its runs as loops."""

    def reference(node: Any) -> Any:
        if not isinstance(node, Reference):
            return node
        own: Any = ast.Name(node.argument.name)
        own.is_flag = node.is_flag
        return own

    def resolve(node: Any) -> Any:
        if isinstance(node, ast.keyword) and getattr(node.value, "is_default", False):
            return None
        if not isinstance(node, Setting):
            return written_out(node)
        if node.expression:
            return read(node, replaced(node.expression, reference))
        own: Any = literal(node.value)
        own.is_default = node.value == node.default and isinstance(node.value, bool) == isinstance(
            node.default, bool
        )
        return own

    return replaced(tree, resolve)
