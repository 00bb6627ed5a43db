"""Read what a checkout offers its users, from its command line and its files alone."""

import json
import re

from harness.support import run

# What lies below these depends on the machine, or on how busy it was.
OPEN_ENDED = {"settings", "versions", "tuning", "speed_ratio"}
MEASURED_ON_SOME_MACHINES = {"energy_j", "peak_device_memory_mb"}
INTERNAL_COMMANDS = {"tracker", "worker"}


def study_keys(checkout):
    """Each key's path with its defaults. A word that a key accepts is listed as `path=word`."""
    schema = json.loads((checkout / "workflow/schemas/study.schema.json").read_text())
    found = {}

    def forms(node):
        yield node
        if "$ref" in node:
            yield from forms(schema["$defs"][node["$ref"].rpartition("/")[2]])
        for other in (*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())):
            yield from forms(other)

    def visit(node, path, above):
        defaults = found.setdefault(path, [])
        for form in forms(node):
            default = form.get("default")
            # A mapping's default is that of its keys, which have their own entries.
            if not isinstance(default, dict | None) and default not in defaults:
                defaults.append(default)
            for word in form.get("enum", [form["const"]] if "const" in form else []):
                found[f"{path}={word}"] = []
            properties = form.get("properties", {})
            kinds = [each["const"] for each in forms(properties.get("name", {})) if "const" in each]
            here = f"{path}({kinds[0]})" if kinds else path
            for key, child in properties.items():
                # Residual blocks and optimizer groups nest without end.
                visit({} if key in above else child, f"{here}.{key}", {*above, key})
            children = [form.get("items"), form.get("additionalProperties")]
            for child in (*children, *form.get("patternProperties", {}).values()):
                if isinstance(child, dict):
                    visit(child, f"{here}.*", above)

    visit(schema, "study", set())
    return dict(sorted(found.items()))


def flags(program, cwd, unlisted=()):
    """Each command's flags. A word that a flag accepts is listed as `--flag=word`."""

    def listed(*command):
        text = run([program, *command, "--help"], cwd=cwd).stdout
        options = "\n".join(re.findall(r"(?m)^  (-\S.*?)(?:  |$)", text))
        found = set(re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*", options))
        for flag, words in re.findall(r"(--[\w-]+) \{(.+?)\}", options):
            found |= {f"{flag}={word}" for word in words.split(",")}
        return sorted(found), text

    own, text = listed()
    commands = re.findall(r"(?m)^    ([a-z][\w-]*)(?:  |$)", text)
    public = [command for command in commands if command not in INTERNAL_COMMANDS]
    return {"crosstrain": own} | {command: listed(command)[0] for command in (*public, *unlisted)}


def make_targets(checkout):
    database = run(["make", "--print-data-base", "--dry-run", "setup"], cwd=checkout).stdout
    return sorted(set(re.findall(r"(?m)^([a-z][\w-]*):(?!=)", database)) - {"make"})


def rules(program, project):
    listed = run([program, "run", "study.yaml", "--list-rules"], cwd=project).stdout
    return sorted(re.findall(r"(?m)^([a-z_]+)(?: \(|$)", listed))


def profiles(checkout):
    return sorted(path.parent.name for path in checkout.glob("profiles/*/config.yaml"))


def leaves(value, path=()):
    """Each value in nested JSON that holds no other, with the keys and indices that lead to it."""
    if value and isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(child, (*path, key))
    else:
        yield path, value


def key_paths(file):
    found = set()
    for path, _ in leaves(json.loads(file.read_text())):
        keys = [key for key in path if isinstance(key, str)]
        if keys[0] == "experiments":
            keys[1:3] = ["*", "*"]
        for depth, key in enumerate(keys, 1):
            if key in MEASURED_ON_SOME_MACHINES:
                break
            found.add(".".join(keys[:depth]))
            if key in OPEN_ENDED:
                break
    return sorted(found)


def result_fields(results):
    """The columns of each CSV file and the key paths of each JSON file."""
    a_run = results / "runs/tuned/paddle/seed0"
    tables = [results / name for name in ("runs.csv", "parity.csv", "curves.csv")]
    tables += [a_run / "steps.csv", a_run / "epochs.csv"]
    records = [a_run / "run.json", a_run / "evaluation.json", results / "summary.json"]
    columns = {file.name: file.read_text().partition("\n")[0].split(",") for file in tables}
    return columns | {file.name: key_paths(file) for file in records}
