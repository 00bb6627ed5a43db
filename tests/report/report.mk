.PHONY: test-latex

# On Debian or Ubuntu it installs TeX Live's smallest set that has booktabs, which needs root.
test-latex: setup-dev
	@kpsewhich booktabs.sty >/dev/null 2>&1 || (apt-get -qq update && DEBIAN_FRONTEND=noninteractive \
		apt-get -qq install -y --no-install-recommends texlive-latex-recommended >/dev/null)
	$(BIN)/pytest -m latex tests/report
