"""Prints docs/settings.md from the fields' declarations: `python -m crossbeam.config.reference`."""

import ast
import inspect
import itertools

from crossbeam.config import usage
from crossbeam.config.fields import Config
from crossbeam.config.settings import SettingField, iter_fields

INTRODUCTION = """# Settings

```console
crossbeam train --config=lm_tiny --config.data.train=text.txt --config.seed=1 --workdir=runs/one
```

`--config.NAME=VALUE` sets any setting below, and a [recipe](first-run.md#write-a-recipe) may
replace its default. `python -m crossbeam.config.reference` generates this page.

| Mark | Meaning |
|---|---|
| mutable | A resume may change the setting without `--allow_change` |
| inherited | `init_from` replaces it with the pretrained model's value |
| code | It holds a class or a function, so only a config file can set it |

## Settings with no effect are rejected

```text
crossbeam: dpo.beta=5.0 has no effect: it is read only by lm_dpo, not by resnet; remove the setting
```

The column *Read by* names the workloads that read a setting, and any condition, by these groups:

| Group | Workloads |
|---|---|
{groups}

These values are accepted even where nothing reads them:

- A default, and a value of the stored run or of `init_from`.
- A recipe's or a config file's value that a later flag leaves unread, as `optimizer.name=adamw`
  does with `lm_tiny`'s `optimizer.adam_lr`. The log names it.
- A value that states what happens anyway, such as `data.holdout=0` beside `data.eval`, or
  `optimizer.final_scale=1` with a constant schedule.
- Any setting of a custom workload, and any `model` setting beside a custom attention, MLP or layer.

In a sweep, a flag goes to the work units that read it, and every unit must read a swept setting.
`eval`, `predict` and `export` reject a new value for a setting that only another command reads.
"""
TABLE_HEADER = "| Setting | Type | Default | Description | Read by | Marks |\n" + "|---" * 6 + "|"
# Ordered so that a group comes after the groups that it contains.
WORKLOAD_GROUPS = {
    "decoders": usage.DECODERS,
    "encoders": usage.ENCODERS,
    "text models": usage.TEXT,
    "transformers": usage.TRANSFORMERS,
    "all": usage.WORKLOADS,
}


def read_field_docstrings(section_type: type) -> dict[str, str]:
    """Returns the string literal that follows each field in the class's source, as one line."""
    (class_node,) = ast.parse(inspect.getsource(section_type)).body
    docstrings = {}
    for field, following in itertools.pairwise(ast.iter_child_nodes(class_node)):
        match field, following:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(str(text))):
                docstrings[name] = " ".join(text.split())
    return docstrings


def _describe_readers(name: str) -> str:
    """Returns the workloads that read the setting `name`, by group, and the conditions."""
    setting_usage = usage.USAGE.get(name, usage.Usage())
    remaining = setting_usage.workloads
    readers = []
    for group, members in reversed(WORKLOAD_GROUPS.items()):
        if set(members) <= set(remaining):
            readers.append(group)
            remaining = tuple(workload for workload in remaining if workload not in members)
    if remaining:
        readers.append(usage.describe_workloads(remaining))
    description = ", ".join(readers)
    if setting_usage.conditions:
        conditions = [condition.description for condition in setting_usage.conditions]
        description += "; " + ", and ".join(conditions)
    return description


def _describe_type(setting: SettingField) -> str:
    if setting.metadata.is_code:
        return "code"
    if setting.metadata.choices:
        return ", ".join(f"`{choice}`" for choice in setting.metadata.choices)
    return "`" + inspect.formatannotation(setting.field.type).replace(" | None", "") + "`"


def _render_row(setting: SettingField, description: str) -> str:
    marks = {
        "mutable": setting.metadata.mutable_on_resume,
        "inherited": setting.metadata.inherited,
        "code": setting.metadata.is_code,
    }
    cells = [
        f"`{setting.name}`",
        _describe_type(setting),
        "none" if setting.value in (None, "", ()) else f"`{setting.value}`",
        description,
        _describe_readers(setting.name),
        ", ".join(mark for mark, applies in marks.items() if applies),
    ]
    return f"| {' | '.join(cells)} |"


def render_page() -> str:
    """Returns the Markdown of docs/settings.md."""
    group_rows = [
        f"| {group} | {usage.describe_workloads(members)} |"
        for group, members in WORKLOAD_GROUPS.items()
    ]
    lines = [INTRODUCTION.format(groups="\n".join(group_rows))]
    sections = itertools.groupby(iter_fields(Config()), lambda setting: type(setting.section))
    for section_type, settings in sections:
        title = "The run" if section_type is Config else section_type.__name__
        docstrings = read_field_docstrings(section_type)
        rows = [_render_row(setting, docstrings[setting.field.name]) for setting in settings]
        lines += [f"## {title}", "", TABLE_HEADER, *rows, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(render_page(), end="")
