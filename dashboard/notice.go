package dashboard

import (
	"net/http"
	"net/url"
	"path"
	"strconv"
)

// origin is the page that a form came from. Whatever the form says, it is one of the dashboard's.
func origin(r *http.Request) (page string, query url.Values) {
	back, err := url.Parse(r.PostForm.Get("back"))
	if err != nil {
		return "", url.Values{}
	}
	if _, page = path.Split(back.Path); pages[page] == nil {
		return "", url.Values{}
	}
	return page, back.Query()
}

// done sends the browser back, with what takeNotice needs.
func done(r *http.Request, did string, changed int64) reply {
	page, query := origin(r)
	if did == "delete" && page == "job" {
		page, query = "jobs", url.Values{}
	}
	query.Set("did", did)
	query.Set("changed", strconv.FormatInt(changed, 10))
	return func(w http.ResponseWriter, _ *http.Request) { redirect(w, address(page, query)) }
}

var notices = map[string]string{
	"pause": "The task is paused. Its running jobs will finish.", "resume": "The task is resumed.",
	"limit": "The limit is set.", "unlimit": "The limit is removed.",
}

// takeNotice removes what done added to a query, and words it. A link can't choose the words.
func takeNotice(query url.Values) string {
	did := query.Get("did")
	changed, err := strconv.ParseInt(query.Get("changed"), 10, 64)
	query.Del("did")
	query.Del("changed")
	if change, ok := bulkChanges[did]; ok && err == nil {
		return change.Past + " " + count(changed, "job") + "."
	}
	return notices[did]
}
