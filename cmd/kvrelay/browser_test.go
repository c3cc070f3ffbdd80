package main

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"kvrelay/internal/testenv"
)

// A browserTab is a page in headless Chromium.
type browserTab struct {
	t   *testing.T
	ctx context.Context
}

// openTab skips the test under -short. The test fails if the console logs a
// warning or an error for which isExpected does not return true.
func openTab(t *testing.T, isExpected func(chromedp.ConsoleMessage) bool) *browserTab {
	t.Helper()
	if testing.Short() {
		t.Skip("starts a browser")
	}
	ctx, cancelTimeout := context.WithTimeout(context.WithoutCancel(t.Context()), 5*time.Minute)
	ctx, closeBrowser := chromedp.NewExecAllocator(ctx, append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(testenv.FindProgram(t, "chromium")), chromedp.DisableGPU, chromedp.WindowSize(1440, 1000),
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
	)...)
	ctx, closeTab := chromedp.NewContext(ctx)
	var consoleReader sync.WaitGroup
	t.Cleanup(func() {
		closeTab()
		closeBrowser()
		cancelTimeout()
		consoleReader.Wait()
	})
	tab := &browserTab{t, ctx}
	tab.runActions()
	messages := chromedp.Console(ctx)
	consoleReader.Go(func() {
		for message, err := range messages {
			if err != nil {
				return
			}
			if message.Type != "debug" && message.Type != "info" && (isExpected == nil || !isExpected(message)) {
				t.Errorf("unexpected console message: %s", message)
			}
		}
	})
	return tab
}

func (tab *browserTab) runActions(actions ...chromedp.Action[chromedp.Void]) {
	tab.t.Helper()
	if err := chromedp.Do(tab.ctx, actions...); err != nil {
		tab.t.Fatal(err)
	}
}

// pressKeys sends keys to the focused element.
func (tab *browserTab) pressKeys(keys string) {
	tab.t.Helper()
	tab.runActions(chromedp.KeyEvent(keys))
}

func (tab *browserTab) click(selector string) {
	tab.t.Helper()
	tab.runActions(chromedp.Click(chromedp.CSS(selector)))
}

// evaluate returns the value of a JavaScript expression of type string.
func (tab *browserTab) evaluate(expression string) string {
	tab.t.Helper()
	value, err := chromedp.Run(tab.ctx, chromedp.Evaluate[string](expression))
	if err != nil {
		tab.t.Fatal(err)
	}
	return value
}

// runUntilLoaded runs startReload, and returns when the page has loaded again.
func (tab *browserTab) runUntilLoaded(startReload chromedp.Action[chromedp.Void]) {
	tab.t.Helper()
	if _, err := chromedp.RunResponse(tab.ctx, startReload); err != nil {
		tab.t.Fatal(err)
	}
}

// runSubtest runs testBody as a subtest in the same page. A failure ends the test, because the page is then in an unknown state.
func (tab *browserTab) runSubtest(name string, testBody func(*testing.T, *browserTab)) {
	if !tab.t.Run(name, func(t *testing.T) { testBody(t, &browserTab{t, tab.ctx}) }) {
		tab.t.FailNow()
	}
}

// replaceText selects the text of the field at selector and types keys over it.
func (tab *browserTab) replaceText(selector, keys string) {
	tab.t.Helper()
	tab.runActions(chromedp.Focus(chromedp.CSS(selector)))
	tab.waitForExpression("(document.activeElement.select(), true)")
	tab.pressKeys(keys)
}

// pasteText is like replaceText, but inserts text at once, which is faster.
func (tab *browserTab) pasteText(selector, text string) {
	tab.t.Helper()
	tab.waitForExpression(fmt.Sprintf(`(field => (field.focus(), field.select(), document.execCommand("insertText", false, %q)))(document.querySelector(%q))`, text, selector))
}

// waitForExpression returns once a JavaScript expression is true.
func (tab *browserTab) waitForExpression(expression string) {
	tab.t.Helper()
	poll := chromedp.Poll[chromedp.Void](expression, chromedp.WithPollingInterval(20*time.Millisecond), chromedp.WithPollingTimeout(time.Minute))
	if err := chromedp.Do(tab.ctx, poll); err != nil {
		pageText, _ := chromedp.Run(tab.ctx, chromedp.Evaluate[string]("document.body.innerText"))
		tab.t.Fatalf("waiting for %s: %v; page text:\n%s", expression, err, pageText)
	}
}

// waitForText returns once a visible element matches selector and its text matches the regular expression pattern.
func (tab *browserTab) waitForText(selector, pattern string) {
	tab.t.Helper()
	tab.waitForExpression(fmt.Sprintf("[...document.querySelectorAll(%q)].some(e => e.checkVisibility() && RegExp(%q, 's').test(e.textContent))", selector, pattern))
}
