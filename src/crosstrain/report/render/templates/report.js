"use strict";
{
  const options = {
    mode: "vega-lite",
    renderer: "svg",
    actions: false,
    config: JSON.parse(document.getElementById("theme").textContent),
    // The page has legends of its own, which wrap.
    patch: (spec) => ({ ...spec, legends: [] }),
  };
  const drawn = new WeakMap();

  async function draw(plot) {
    const width = plot.clientWidth;
    const before = drawn.get(plot);
    if (!width || before?.width === width) return;
    const spec = JSON.parse(plot.nextElementSibling.textContent);
    const sized = { ...spec, width, autosize: { type: "fit-x", contains: "padding" } };
    const done = (async () => {
      (await before?.done)?.finalize();
      return vegaEmbed(plot, sized, options);
    })();
    drawn.set(plot, { width, done });
    await done;
    plot.dataset.drawn = width;
  }

  // A hidden plot has no width, so this also draws each one when it is first shown.
  const observer = new ResizeObserver((entries) =>
    setTimeout(() => entries.forEach((entry) => draw(entry.target))),
  );
  document.querySelectorAll(".plot").forEach((plot) => observer.observe(plot));

  for (const menu of document.querySelectorAll(".choice select")) {
    const views = menu.closest(".choice").querySelectorAll(".view");
    menu.addEventListener("change", () =>
      views.forEach((view, position) => (view.hidden = position !== menu.selectedIndex)),
    );
  }
}
