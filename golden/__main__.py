"""Rewrite traces/ from the derivations, and remove any trace that no longer has one."""

from .catalogue import DIRECTORY, derive_files


def main() -> None:
    files = derive_files()
    DIRECTORY.mkdir(exist_ok=True)
    for path in DIRECTORY.glob("*.json"):
        if path.name not in files:
            path.unlink()
    for name, text in files.items():
        (DIRECTORY / name).write_text(text, encoding="utf-8", newline="\n")
    print(f"wrote {len(files)} traces to {DIRECTORY}")


if __name__ == "__main__":
    main()
