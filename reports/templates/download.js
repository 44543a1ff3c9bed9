// Each download link reuses its image's data URL, so that the page contains each figure only once.
for (const figure of document.querySelectorAll("figure")) {
  figure.querySelector("a").href = figure.querySelector("img").src;
}
