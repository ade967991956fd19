// Gradio's loading screen leaves its timer and its spinner running after it has gone. They ask for sixty frames a
// second for as long as the tab lives, which takes about a tenth of the speed of a model on two cores.

const MAX_LOOPS = 2; // Gradio leaves at most this many animation loops running.
const STEADY_FRAMES = 20;

/** Cancels Gradio's leftover animation loops, once nothing else has requested a frame for a while. */
export function stopLeftOverAnimations() {
  let [last, usual, steady, tries] = [0, 0, 0, 1200];
  // Between two frames each loop has made exactly one request, so any other animation changes the count.
  const poll = () => {
    const id = requestAnimationFrame(() => setTimeout(poll));
    const others = id - last - 1; // Request ids are consecutive.
    [last, usual, steady] = [id, others, others === usual && others <= MAX_LOOPS ? steady + 1 : 0];
    if (steady === STEADY_FRAMES) for (let each = id - others; each <= id; each++) cancelAnimationFrame(each);
    else if (--tries === 0) cancelAnimationFrame(id);
  };
  poll();
}
