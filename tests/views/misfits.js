// Returns a sentence for each thing inside an element of the class "box" that a reader cannot see
// whole, without scrolling sideways or zooming in.
() => {
  const SLACK = 1, SMALLEST_TEXT = 9.5;
  const QUANTITY = /\d\s(?:[KMGT]iB|B|[um]?s|[kMGTP]?FLOP)\b/g;
  const found = [];

  const sticksOut = (inner, outer, slack) => {
    const [a, b] = [inner.getBoundingClientRect(), outer.getBoundingClientRect()];
    return a.width > 0 && (a.left < b.left - slack || a.right > b.right + slack);
  };
  const scrolls = (element) =>
    getComputedStyle(element).overflowX !== "visible" &&
    element.scrollWidth > element.clientWidth + SLACK;
  const textSize = (element) =>
    parseFloat(getComputedStyle(element).fontSize) * visualViewport.scale *
    (element.getCTM ? Math.hypot(element.getCTM().a, element.getCTM().b) : 1);
  const partsAQuantity = (node) =>
    [...node.data.matchAll(QUANTITY)].some((match) => {
      const range = new Range();
      range.setStart(node, match.index);
      range.setEnd(node, match.index + match[0].length);
      return new Set([...range.getClientRects()].map((line) => line.top)).size > 1;
    });

  for (const box of document.querySelectorAll(".box")) {
    for (const element of [box, ...box.querySelectorAll("*")]) {
      const report = (what) =>
        found.push(`${box.title}: <${element.localName}> ${what}: ${element.textContent.slice(0, 60)}`);
      const texts = [...element.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE);
      const figure = element.ownerSVGElement;
      if (figure ? sticksOut(element, figure, 3) : sticksOut(element, box, SLACK)) report("sticks out");
      if (!figure && scrolls(element)) report("scrolls");
      if (element.localName === "td" && element.scrollWidth > element.clientWidth + SLACK) report("spills");
      if (texts.length && textSize(element) < SMALLEST_TEXT) report("is too small to read");
      if (texts.some(partsAQuantity)) report("parts a number from its unit");
    }
  }
  return found;
}
