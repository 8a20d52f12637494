"""The manual's pages, links and samples.

A fenced block is a sample unless its language is `text`. A page's samples of one language run in
order, in a folder that has a volume mounted on `mnt`. A comment on the line before excuses one:

    <!-- not run: REASON -->
    <!-- run by: TEST_FILE -->
"""

import re

from volume import ROOT

FENCE = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)


def pages(root=ROOT):
    return sorted([*root.glob("*.md"), *root.glob("docs/**/*.md")])


def samples(language):
    """Maps the name of each page that has samples to run in that language to their list."""
    found = {}
    for page in pages():
        for excuse, its_language, code in FENCE.findall(page.read_text()):
            if its_language == language and not excuse:
                found.setdefault(str(page.relative_to(ROOT)), []).append(code)
    return found


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / name).resolve() if name else page, anchor


def broken_links(root):
    return [
        f"{page}: {target}#{anchor}"
        for page in pages(root)
        for target, anchor in links(page)
        if not (target.is_file() and target.is_relative_to(root))
        or (anchor and anchor not in anchors(target))
    ]
